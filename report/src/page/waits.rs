//! The part of the report's page that lists the longest waits.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use tracyd_common::text::counted;

use super::{Page, Tone, percent, time, woken_by};
use crate::summary::shortened;
use crate::variety::Family;
use crate::{Report, Wait, add};

const WAITS: usize = 5;
const WAITS_OFF_CPU: usize = 30;

/// The sum of the waits that the threads of one pool have in common, and those threads.
struct PooledWait {
    sum: Wait,
    tids: BTreeSet<u32>,
}

impl Report {
    pub(crate) fn write_waits(&self, page: &mut Page) {
        let shown = if self.filter.is_off_cpu() {
            WAITS_OFF_CPU
        } else {
            WAITS
        };
        // Whoever names a thread wants its waits, idle or not.
        let is_listed = |it: &&Wait| !it.idle || !self.filter.threads.is_empty();
        let (waits, idle): (Vec<_>, Vec<_>) = self.waits.iter().partition(is_listed);
        if self.waits.is_empty() {
            return;
        }
        page.heading("Longest waits");
        let waits = pooled(waits);
        for it in waits.iter().take(shown) {
            self.write_wait(page, it);
        }
        page.more(waits.len() + self.waits_omitted as usize, shown);
        let Some(longest) = idle.first() else { return };
        if self.filter.is_off_cpu() {
            page.heading("Idle threads, which waited for work");
            let idle = pooled(idle);
            idle.iter()
                .take(WAITS)
                .for_each(|it| self.write_wait(page, it));
            return page.more(idle.len(), WAITS);
        }
        let threads = BTreeSet::from_iter(idle.iter().map(|it| it.tid)).len() as u64;
        let total = time(
            idle.iter()
                .map(|it| it.total_ns)
                .fold(0, u64::saturating_add),
        );
        let (threads, name) = (counted(threads, "idle thread"), shortened(&longest.thread));
        page.line(
            1,
            Tone::Faint,
            &format!("{threads}, such as {name}, waited {total} for work; --off-cpu shows where"),
        );
    }

    fn write_wait(&self, page: &mut Page, PooledWait { sum, tids }: &PooledWait) {
        let mut thread = shortened(&sum.thread);
        if self.has_several_processes() {
            thread += &format!(" ({} {})", shortened(&sum.process), sum.pid);
        }
        if tids.len() > 1 {
            thread += &format!(" and {} like it", tids.len() - 1);
        }
        let what = format!(
            "{thread}, {}, {}{}",
            counted(sum.count, "time"),
            woken_by(&sum.waker),
            remark(sum)
        );
        page.entry(1, &time(sum.total_ns), &what, Some(&sum.stack));
    }
}

/// Joins the waits that have the same stack, on threads of one family and with wakers of one family.
fn pooled(waits: Vec<&Wait>) -> Vec<PooledWait> {
    let (mut pools, mut indexes) = (Vec::<PooledWait>::new(), foldhash::HashMap::default());
    for wait in waits {
        let key = (
            Family::of(&wait.process, &wait.thread),
            Family::of("", &wait.waker),
            &wait.stack.frames,
        );
        let index = *indexes.entry(key).or_insert_with(|| {
            let sum = Wait {
                count: 0,
                total_ns: 0,
                estimated_ns: 0,
                ..wait.clone()
            };
            pools.push(PooledWait {
                sum,
                tids: BTreeSet::new(),
            });
            pools.len() - 1
        });
        let PooledWait { sum, tids } = &mut pools[index];
        add(&mut sum.count, wait.count);
        add(&mut sum.total_ns, wait.total_ns);
        add(&mut sum.estimated_ns, wait.estimated_ns);
        tids.insert(wait.tid);
    }
    pools.sort_by_key(|it| Reverse(it.sum.total_ns));
    pools
}

pub(super) fn remark(wait: &Wait) -> String {
    match wait.estimated_ns {
        _ if wait.stack.frames.is_empty() => " (no stack)".into(),
        0 => String::new(),
        estimated => format!(" ({} estimated)", percent(estimated, wait.total_ns)),
    }
}
