//! Matches processes and their deaths against a rule.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use glob::Pattern;
use nix::fcntl::readlinkat;
use tracyd_common::cgroup::unit_name;
use tracyd_control::CORE_SIGNALS;
use tracyd_control::worker::ProcessInfo;
use tracyd_sys::procfs::{cgroup_path, stand_in};

use crate::checked_broker::ProcessCreds;
use crate::config::{Config, Rule};

pub fn process_info(pid: u32) -> io::Result<ProcessInfo> {
    let directory = Path::new("/proc").join(pid.to_string());
    let read = |entry: &str| {
        fs::read(directory.join(entry)).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    };
    let process = File::open(&directory)?;
    let process = stand_in(&process).unwrap_or(process);
    let exe = readlinkat(&process, "exe")?;
    let exe = exe.to_string_lossy();
    let cgroups = read("cgroup")?;
    let creds = ProcessCreds::of(&process)?;
    let info = ProcessInfo {
        exe: exe.strip_suffix(" (deleted)").unwrap_or(&exe).into(),
        name: read("comm")?.trim_end_matches('\n').into(),
        cgroup: cgroup_path(&cgroups).unwrap_or_default().into(),
        uid: creds.uid,
        real_uid: creds.uid,
        plain_user: creds.plain_user.map(|user| (user.uid, user.gid)),
    };
    Ok(info.with_group_checked())
}

impl Rule {
    /// Whether it profiles chosen programs, as opposed to the whole host or nothing.
    pub fn profiles_programs(&self) -> bool {
        self.profile && !self.all
    }

    pub fn matches(&self, info: &ProcessInfo) -> bool {
        let holds = |pattern: &Option<Pattern>, test: &dyn Fn(&Pattern) -> bool| {
            pattern.as_ref().is_none_or(test)
        };
        let is_unit = |it: &Pattern, part: &str| {
            it.matches(part)
                || part
                    .strip_suffix(".service")
                    .is_some_and(|stem| it.matches(stem))
        };
        holds(&self.exe, &|it| it.matches(&info.exe))
            && holds(&self.name, &|it| {
                it.matches(&info.name)
                    || info
                        .exe
                        .rsplit('/')
                        .next()
                        .is_some_and(|file| it.matches(file))
            })
            && holds(&self.unit, &|it| {
                info.cgroup
                    .split('/')
                    .any(|part| part.contains('.') && is_unit(it, unit_name(part)))
            })
            && holds(&self.cgroup, &|it| {
                Path::new(&info.cgroup)
                    .ancestors()
                    .any(|path| it.matches_path(path))
            })
            && self.user.is_none_or(|uid| uid == info.uid)
    }

    /// Lists the signals whose deaths the rule keeps, besides kills for lack of memory.
    pub fn kept_signals(&self) -> impl Iterator<Item = i32> {
        CORE_SIGNALS
            .iter()
            .chain(&self.signals)
            .copied()
            .filter(|_| self.crashes)
    }
}

impl Config {
    pub fn keeps_crash(&self, info: &ProcessInfo, signal: i32, out_of_memory: bool) -> bool {
        let is_kept = |rule: &Rule| {
            rule.crashes && (out_of_memory || rule.kept_signals().any(|kept| kept == signal))
        };
        self.rules().any(|rule| is_kept(rule) && rule.matches(info))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_that_a_rule_gives_must_match() {
        let info = ProcessInfo {
            exe: "/opt/game/bin/a-rather-long-name".into(),
            name: "a-rather-long-n".into(),
            cgroup: "/system.slice/game@2.service/render".into(),
            uid: 1000,
            real_uid: 1000,
            plain_user: None,
        };
        let matches = |text: &str| toml::from_str::<Rule>(text).unwrap().matches(&info);
        for text in [
            "",
            "exe = '/opt/game/*'",
            "name = 'a-rather-long-name'",
            "unit = 'game@*'",
            "unit = 'game@2.service'",
            "cgroup = '/system.slice'\nuser = 1000",
        ] {
            assert!(matches(text), "{text}");
        }
        for text in [
            "exe = '/opt/game'",
            "name = 'a-rather'",
            "unit = 'game'",
            "unit = 'render'",
            "cgroup = '/system'",
            "unit = 'game@2'\nuser = 'root'",
        ] {
            assert!(!matches(text), "{text}");
        }
        assert_eq!((info.unit(), info.owner()), (Some("game@2.service"), 0));
    }

    #[test]
    fn a_unit_whose_cgroup_is_escaped_goes_by_its_own_name() {
        let info = ProcessInfo {
            cgroup: "/system.slice/_memory.service".into(),
            ..ProcessInfo::default()
        };
        assert!(
            toml::from_str::<Rule>("unit = 'memory'")
                .unwrap()
                .matches(&info)
        );
        assert_eq!(info.unit(), Some("memory.service"));
    }
}
