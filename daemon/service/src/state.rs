//! The state that the service's threads share.

use std::sync::{Arc, RwLock};

use crate::access::Rights;
use crate::archive::Archive;
use crate::checked_broker::RelayStarter;
use crate::config::Config;
use crate::exporter::Exporter;
use crate::relays::{Relays, SessionRelays};
use crate::rule_handle::RuleHandle;
use crate::sessions::Sessions;
use crate::shared_port::SharedPort;
use crate::workers::Workers;

/// The parts of the service that its threads share.
pub struct Service {
    pub config: RwLock<Arc<Config>>,
    pub workers: Workers,
    pub relays: Relays,
    pub sessions: Sessions,
    pub archive: Archive,
    pub port: SharedPort,
    pub rules: RuleHandle,
    pub exporter: Exporter,
}

impl Service {
    pub fn config(&self) -> Arc<Config> {
        self.config.read().unwrap().clone()
    }

    /// Gives a session with these rights its way to the relays.
    pub fn relays_for(&self, rights: Rights, config: &Config) -> Box<dyn RelayStarter> {
        Box::new(SessionRelays {
            relays: self.relays.clone(),
            workers: self.workers.clone(),
            rights,
            memory_limit: config.limits.memory,
        })
    }
}
