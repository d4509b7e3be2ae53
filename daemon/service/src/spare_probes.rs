//! Keeps probes loaded between sessions, so that a session need not wait for the kernel's verifier.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use tracing::debug;
use tracyd_ebpf::{Config, Error, Probes, Programs};

/// Each set that is ready for a rule holds the buffers of a session, in the kernel's memory.
const MAX_READY: usize = 4;
/// Each set of programs takes a few megabytes there. Past this, the one that has been idle longest goes.
const MAX_IDLE: usize = 4;

/// Sets of probes that are not attached, and so cost no CPU time.
#[derive(Default)]
pub struct SpareProbes {
    /// These have their buffers, since a rule's program is running by the time that they are needed.
    ready: Mutex<Vec<Probes>>,
    /// These have served a session that has ended.
    idle: Mutex<VecDeque<Programs>>,
    wanted: Mutex<Vec<Config>>,
    loading: Mutex<Option<JoinHandle<()>>>,
}

impl SpareProbes {
    /// Starts to make a set ready for each of these that lacks one, and drops any others.
    pub fn keep_ready(self: &Arc<Self>, mut wanted: Vec<Config>) {
        let mut loading = self.loading.lock().unwrap();
        if loading.as_ref().is_some_and(|it| !it.is_finished()) {
            return;
        }
        wanted.truncate(MAX_READY);
        let mut missing = wanted.clone();
        self.ready.lock().unwrap().retain(|probes| {
            let index = missing.iter().position(|it| probes.suit(it));
            if index.is_none() {
                // It may lack the rings of a new CPU, and is then to be replaced.
                self.wanted.lock().unwrap().clear();
            }
            index.map(|it| missing.remove(it)).is_some()
        });
        // After a failure, the next try waits for a change.
        if std::mem::replace(&mut *self.wanted.lock().unwrap(), wanted.clone()) == wanted
            || missing.is_empty()
        {
            return;
        }
        let spares = self.clone();
        let load = move || {
            for config in missing {
                match spares.take(&config) {
                    Ok(probes) => spares.ready.lock().unwrap().push(probes),
                    Err(error) => debug!("cannot load probes ahead: {error}"),
                }
            }
            tracyd_sys::allocator::return_free_memory();
        };
        *loading = thread::Builder::new()
            .name("spare probes".into())
            .spawn(load)
            .ok();
    }

    /// Returns when nothing is being loaded.
    pub fn wait(&self) {
        let loading = self.loading.lock().unwrap().take();
        // A panic has been printed, and only leaves a set missing.
        let _ = loading.map(JoinHandle::join);
    }

    /// Takes a set that is ready for a rule, or else any other.
    pub fn take_ready(&self, config: &Config) -> Result<Probes, Error> {
        let mut ready = self.ready.lock().unwrap();
        let spare = ready
            .iter()
            .position(|it| it.suit(config))
            .map(|it| ready.remove(it));
        drop(ready);
        self.wanted.lock().unwrap().clear();
        spare.map_or_else(|| self.take(config), Ok)
    }

    /// Uses the programs of an earlier session, or else loads new ones.
    pub fn take(&self, config: &Config) -> Result<Probes, Error> {
        let mut idle = self.idle.lock().unwrap();
        let spare = (idle.iter().rposition(|it| it.suit(config))).and_then(|it| idle.remove(it));
        drop(idle);
        debug!(is_loaded = spare.is_some(), "preparing probes");
        spare.map_or_else(|| Probes::load(config), Probes::reuse)
    }

    /// Detaches the probes of a session that has ended, and keeps their programs.
    pub fn give_back(&self, probes: Probes) {
        let programs = probes.into_programs();
        let mut idle = self.idle.lock().unwrap();
        idle.extend(programs);
        if idle.len() > MAX_IDLE {
            idle.pop_front();
        }
        debug!(sets = idle.len(), "keeping probes for later sessions");
    }
}
