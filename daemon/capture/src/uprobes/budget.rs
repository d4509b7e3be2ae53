//! Bounds the time that a program spends in uprobes, and chooses what to let go.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{ThreadId, Time};

use super::plan::Subject;

/// Probes may take this share of a thread's time, and a burst on top. Over any 2.5 s the two make
/// at most 5%.
const PERCENT: u64 = 4;
const BURST_NS: u64 = 25_000_000;
/// Each overrun halves the burst, down to this, so that many hot functions do not each get a whole
/// one.
const MIN_BURST_NS: u64 = 2_000_000;

/// A token bucket for each thread, and one for all CPUs together, which many threads may share.
pub struct Budget {
    threads: HashMap<ThreadId, Bucket>,
    /// The buckets of ended threads pass to new ones, so that short threads get no burst each.
    spare: Vec<Bucket>,
    machine: Bucket,
}

struct Bucket {
    /// For how many threads' time it stands.
    width: u64,
    burst_ns: u64,
    left_ns: u64,
    refilled_at: Time,
    /// When it was last full, and what each subject has cost since then.
    since: Time,
    spent: HashMap<u64, (u64, Arc<Subject>)>,
}

impl Budget {
    pub fn new(cpus: usize) -> Self {
        Self {
            threads: HashMap::default(),
            spare: Vec::new(),
            machine: Bucket::new(cpus.max(1) as u64),
        }
    }

    /// Accounts for one hit. Returns what has to be let go, which is mostly nothing.
    pub fn charge(
        &mut self,
        time: Time,
        thread: ThreadId,
        subject: &Arc<Subject>,
        cost_ns: u64,
    ) -> Vec<Arc<Subject>> {
        let own = self
            .threads
            .entry(thread)
            .or_insert_with(|| self.spare.pop().unwrap_or_else(|| Bucket::new(1)));
        let overruns = own.charge(time, subject, cost_ns);
        match overruns.is_empty() {
            true => self.machine.charge(time, subject, cost_ns),
            false => overruns,
        }
    }

    pub fn end_thread(&mut self, thread: ThreadId) {
        self.spare.extend(self.threads.remove(&thread));
    }

    /// Forgets the buckets that are full again.
    pub fn prune(&mut self, time: Time) {
        let is_in_use = |it: &Bucket| it.allowance(time.saturating_sub(it.refilled_at)) < BURST_NS;
        self.threads.retain(|_, it| is_in_use(it));
        self.spare.retain(is_in_use);
    }
}

impl Bucket {
    fn new(width: u64) -> Self {
        Self {
            width,
            burst_ns: BURST_NS * width,
            left_ns: BURST_NS * width,
            refilled_at: 0,
            since: 0,
            spent: HashMap::default(),
        }
    }

    fn allowance(&self, elapsed: Time) -> u64 {
        elapsed.saturating_mul(PERCENT * self.width) / 100
    }

    fn charge(&mut self, time: Time, subject: &Arc<Subject>, cost_ns: u64) -> Vec<Arc<Subject>> {
        let refill = self.allowance(time.saturating_sub(self.refilled_at));
        (self.left_ns, self.refilled_at) = (self.left_ns.saturating_add(refill), time);
        if self.left_ns >= self.burst_ns {
            self.burst_ns = self.left_ns.min(BURST_NS * self.width);
            self.restart(time);
        }
        self.spent
            .entry(subject.id)
            .or_insert_with(|| (0, subject.clone()))
            .0 += cost_ns;
        if let Some(left_ns) = self.left_ns.checked_sub(cost_ns) {
            self.left_ns = left_ns;
            return Vec::new();
        }
        let overruns = self.costliest(time.saturating_sub(self.since).max(1));
        self.burst_ns = (self.burst_ns / 2).max(MIN_BURST_NS * self.width);
        self.restart(time);
        overruns
    }

    fn restart(&mut self, time: Time) {
        (self.left_ns, self.since) = (self.burst_ns, time);
        self.spent.clear();
    }

    /// Chooses subjects until the others would stay well within the allowance.
    fn costliest(&mut self, elapsed: Time) -> Vec<Arc<Subject>> {
        let mut spent = Vec::from_iter(self.spent.drain().map(|(_, it)| it));
        spent.retain(|(_, subject)| !subject.is_let_go());
        spent.sort_by_key(|(cost_ns, _)| Reverse(*cost_ns));
        let mut rest_ns: u64 = spent.iter().map(|(cost_ns, _)| cost_ns).sum();
        // A subject that has cost this little was hardly called, however short the time.
        let bearable_ns = (self.allowance(elapsed) * 2 / 3).max(MIN_BURST_NS / 4);
        let chosen = spent.into_iter().take_while(|(cost_ns, _)| {
            let is_too_much = rest_ns > bearable_ns;
            rest_ns -= cost_ns;
            is_too_much
        });
        chosen.map(|(_, subject)| subject).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COST_NS: u64 = 10_000;
    const SECOND: Time = 1_000_000_000;

    /// Calls each subject at its interval on one thread. Returns when each was let go.
    fn let_go_at<const N: usize>(intervals: [Time; N]) -> [Option<Time>; N] {
        let subjects = intervals.map(|_| Subject::named("f", false));
        let (mut budget, mut ends) = (Budget::new(64), [None; N]);
        for time in (0..10 * SECOND).step_by(COST_NS as usize) {
            for index in (0..N).filter(|&it| time % intervals[it] == 0 && !subjects[it].is_let_go())
            {
                for overrun in budget.charge(SECOND + time, ThreadId(1), &subjects[index], COST_NS)
                {
                    overrun.set_let_go(true);
                    ends[subjects.iter().position(|it| it.id == overrun.id).unwrap()] = Some(time);
                }
            }
        }
        ends
    }

    #[test]
    fn no_function_costs_more_than_five_percent() {
        for interval in [1, 2, 5, 10, 15, 20].map(|it| it * COST_NS) {
            let [Some(end)] = let_go_at([interval]) else {
                panic!("a call every {interval} ns was kept");
            };
            assert!(
                end / interval * COST_NS <= end.max(5 * SECOND / 2) / 20 + COST_NS,
                "{interval}: {end}"
            );
        }
    }

    #[test]
    fn only_the_hot_function_is_let_go() {
        let ends = let_go_at([2 * COST_NS, 100 * COST_NS, 1000 * COST_NS]);
        assert_eq!(ends.map(|it| it.is_some()), [true, false, false]);
        assert_eq!(let_go_at([26 * COST_NS]), [None]);
    }

    #[test]
    fn short_threads_in_a_row_share_one_allowance() {
        let (mut budget, subject) = (Budget::new(64), Subject::named("f", false));
        let is_let_go = (0..10_000).any(|hit| {
            let thread = ThreadId(hit as u32);
            let overruns = budget.charge(SECOND + hit * COST_NS, thread, &subject, COST_NS);
            budget.end_thread(thread);
            !overruns.is_empty()
        });
        assert!(is_let_go);
    }

    #[test]
    fn many_threads_on_few_cpus_share_one_allowance() {
        let (mut budget, subject) = (Budget::new(2), Subject::named("f", false));
        let is_let_go = (0..10_000).any(|hit| {
            let thread = ThreadId(hit as u32 % 1000);
            !budget
                .charge(SECOND + hit * COST_NS, thread, &subject, COST_NS)
                .is_empty()
        });
        assert!(is_let_go);
    }
}
