//! Keeps the worker that sends profiles running, and passes the sessions' requests on to it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use nix::fcntl::{FcntlArg, fcntl};
use tracing::warn;
use tracyd_control::SessionCommand;
use tracyd_control::otlp::{Backend, ExportCounts};
use tracyd_control::worker::{Role, WorkerConfig, WorkerEvent};
use tracyd_sys::credentials::Account;

use crate::config::Config;
use crate::workers::{Launch, Worker, Workers};

/// The worker tries for a part of this time to empty its queue.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// The service's handle on the exporter.
#[derive(Default)]
pub struct Exporter(Mutex<State>);

#[derive(Default)]
struct State {
    running: Option<Running>,
    /// The counts of the workers that have ended, and of what came while there was none.
    earlier: ExportCounts,
}

struct Running {
    worker: Arc<Worker>,
    backend: Backend,
    /// How many profiles it has been given.
    given: u64,
    counts: Arc<Mutex<ExportCounts>>,
}

impl Exporter {
    /// Brings the worker in line with the configuration, and replaces one that has died.
    pub fn review(&self, workers: &Workers, config: &Config) -> Result<()> {
        let Some(otlp) = &config.otlp else {
            self.stop();
            return Ok(());
        };
        let mut state = self.0.lock().unwrap();
        if let Some(ended) = state.running.take_if(|it| it.worker.has_ended()) {
            state.retire(&ended);
        }
        match &mut state.running {
            Some(running) if running.backend == otlp.backend => {}
            // The queue stays, so that mending the address delivers it.
            Some(running) => {
                running.backend = otlp.backend.clone();
                running
                    .worker
                    .command(&SessionCommand::Redirect(otlp.backend.clone().into()), &[])
                    .inspect_err(|_| running.worker.kill())?;
            }
            None => {
                let counts = Arc::<Mutex<ExportCounts>>::default();
                let reported = counts.clone();
                let worker_config = WorkerConfig {
                    account: Account::NOBODY,
                    memory_limit: config.limits.memory,
                    role: Role::Exporter(otlp.backend.clone().into()),
                };
                let worker = workers.launch(Launch {
                    on_event: Box::new(move |event, _| {
                        if let WorkerEvent::Exported(counts) = event {
                            *reported.lock().unwrap() = counts;
                        }
                    }),
                    ..Launch::new("the OTLP exporter".into(), worker_config)
                })?;
                state.running = Some(Running {
                    worker,
                    backend: otlp.backend.clone(),
                    given: 0,
                    counts,
                });
            }
        }
        Ok(())
    }

    /// Passes on a request, without reading it.
    pub fn export(&self, request: OwnedFd, profiles: u32) {
        // Only a file in memory has seals. Reading any other could hang the exporter.
        let is_in_memory = fcntl(&request, FcntlArg::F_GET_SEALS).is_ok();
        let (mut state, profiles) = (self.0.lock().unwrap(), u64::from(profiles));
        match state.running.as_mut().filter(|_| is_in_memory) {
            Some(running) => {
                running.given += profiles;
                if running
                    .worker
                    .command(&SessionCommand::Export { profiles }, &[request.as_fd()])
                    .is_err()
                {
                    running.worker.kill();
                }
            }
            None => state.earlier.dropped += profiles,
        }
    }

    pub fn counts(&self) -> ExportCounts {
        let state = self.0.lock().unwrap();
        let current = state.running.as_ref().map(|it| *it.counts.lock().unwrap());
        sum(state.earlier, current.unwrap_or_default())
    }

    pub fn stop(&self) {
        let running = self.0.lock().unwrap().running.take();
        if let Some(running) = running {
            running.worker.stop(STOP_TIMEOUT);
            self.0.lock().unwrap().retire(&running);
        }
    }
}

impl State {
    fn retire(&mut self, ended: &Running) {
        let counts = *ended.counts.lock().unwrap();
        let left = ended
            .given
            .saturating_sub(counts.delivered + counts.rejected + counts.dropped);
        if left > 0 {
            warn!("the OTLP exporter has ended, and {left} profiles that it had not sent are lost");
        }
        self.earlier = sum(
            self.earlier,
            ExportCounts {
                dropped: counts.dropped + left,
                queued: 0,
                queued_bytes: 0,
                ..counts
            },
        );
    }
}

fn sum(earlier: ExportCounts, later: ExportCounts) -> ExportCounts {
    ExportCounts {
        delivered: earlier.delivered + later.delivered,
        rejected: earlier.rejected + later.rejected,
        dropped: earlier.dropped + later.dropped,
        retries: earlier.retries + later.retries,
        ..later
    }
}
