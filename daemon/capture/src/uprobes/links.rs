//! The uprobes that each process has in each file, and the leases that keep those files unchanged.

use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_broker::{UprobeFacts, UprobeSite};
use tracyd_recording::{ProcessId, Time};
use tracyd_sys::lease::ReadLease;

use super::plan::Plan;
use super::shared::Shared;
use crate::process::mapped_file::FileVersion;

/// A pid and a file.
pub type LinkKey = (u32, FileVersion);

/// The uprobes that one process has in one file. They outlast its execs.
pub struct Link {
    pub process: ProcessId,
    pub sites: Vec<UprobeSite>,
    /// All of the sites have been in place since this time.
    pub attached_at: Time,
    pub unused_since: Option<Time>,
    file: Arc<File>,
}

/// What the broker holds for a session.
pub struct Links {
    shared: Arc<Shared>,
    pub attached: HashMap<LinkKey, Link>,
    /// If a probed file were rewritten and loaded again, its probes would land inside instructions.
    /// A lease holds the writer up until they are gone. A file without one is only watched.
    leases: HashMap<FileVersion, Option<ReadLease>>,
    /// When any breakpoints were last taken out.
    pub last_removal: Time,
}

impl Links {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            attached: HashMap::default(),
            leases: HashMap::default(),
            last_removal: 0,
        }
    }

    pub fn get(&self, key: LinkKey, process: ProcessId) -> Option<&Link> {
        self.attached.get(&key).filter(|it| it.process == process)
    }

    /// Makes these the probes of a process in a file. If that fails, it has none there.
    pub fn set(
        &mut self,
        key: LinkKey,
        process: ProcessId,
        plan: &Plan,
        sites: Vec<UprobeSite>,
    ) -> io::Result<()> {
        if sites.is_empty() || self.get(key, process).is_none() {
            self.detach(|other, _| other == key);
        }
        let before = self.attached.get(&key).map_or(&[][..], |it| &it.sites);
        if before == sites {
            return Ok(());
        }
        if sites.len() < before.len() {
            self.last_removal = tracyd_sys::now();
        }
        if let Err(error) = self.attach(key, plan, &sites) {
            self.detach(|other, _| other == key);
            return Err(error);
        }
        let link = Link {
            process,
            sites,
            attached_at: tracyd_sys::now(),
            unused_since: None,
            file: plan.file.clone(),
        };
        self.attached.insert(key, link);
        Ok(())
    }

    fn attach(
        &mut self,
        (pid, file): LinkKey,
        plan: &Plan,
        sites: &[UprobeSite],
    ) -> io::Result<()> {
        let Shared { broker, facts, .. } = &*self.shared;
        if facts.get().is_none() {
            let read = UprobeFacts::read(broker.uprobe_facts()?)?;
            facts.get_or_init(|| read);
        }
        if let Entry::Vacant(entry) = self.leases.entry(file) {
            let lease = ReadLease::take(&plan.file).ok();
            if !plan.is_current() {
                return Err(io::Error::other("it has changed since it was read"));
            }
            entry.insert(lease);
        }
        broker.set_uprobes(pid, &plan.file, sites)?;
        tracing::debug!(
            pid,
            path = plan.path,
            sites = sites.len(),
            "set the uprobes of a file"
        );
        Ok(())
    }

    /// Closes some links. Returns a pipe for each, which ends when its probes are gone.
    pub fn detach(&mut self, is_chosen: impl Fn(LinkKey, &Link) -> bool) -> Vec<File> {
        let mut ends = Vec::new();
        for ((pid, _), link) in self.attached.extract_if(|&key, link| is_chosen(key, link)) {
            self.last_removal = tracyd_sys::now();
            match self.shared.broker.set_uprobes(pid, &link.file, &[]) {
                Ok(end) => ends.push(end),
                Err(error) => tracing::debug!(pid, "cannot detach: {error}"),
            }
        }
        ends
    }

    /// Takes all probes out of the files that are being rewritten, and returns those files.
    pub fn detach_rewritten(&mut self) -> Vec<FileVersion> {
        let is_rewritten = |file: FileVersion, lease: &Option<ReadLease>| match lease {
            Some(lease) => lease.is_broken(),
            None => self.shared.plan(file).is_some_and(|it| !it.is_current()),
        };
        let rewritten = Vec::from_iter(
            self.leases
                .extract_if(|&file, lease| is_rewritten(file, lease)),
        );
        for (file, _) in &rewritten {
            for mut end in self.detach(|key, _| key.1 == *file) {
                // The pipe has nothing to read, and ends when the probes are gone.
                let _ = end.read(&mut [0]);
            }
        }
        rewritten.into_iter().map(|(file, _)| file).collect()
    }

    /// Gives up the leases of the files that no link probes.
    pub fn release_leases(&mut self) {
        let attached = &self.attached;
        self.leases
            .retain(|file, _| attached.keys().any(|key| key.1 == *file));
    }
}
