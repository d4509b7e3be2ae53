//! The service's own viewer port, which leads to the newest session that a viewer's user may see.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tracyd_protocol::HandshakeStatus;

use super::access::Rights;
use super::{Service, journal};
use crate::control::Order;
use crate::{owner, viewer};

const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// A viewer that waits for a session tries again many times a second.
const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct SharedPort(OnceLock<SocketAddr>);

impl SharedPort {
    pub fn address(&self) -> Option<SocketAddr> {
        self.0.get().copied()
    }
}

/// The default port may be a Tracy client's for now, and is tried again. One that was given must be free.
pub fn open(service: &Arc<Service>, given: Option<SocketAddr>) -> Result<()> {
    let address = given.unwrap_or(viewer::DEFAULT_ADDRESS);
    let bind = move |service: &Service| -> std::io::Result<TcpListener> {
        let listener = TcpListener::bind(address)?;
        let _ = service.port.0.set(listener.local_addr()?);
        Ok(listener)
    };
    let mut listener = match bind(service) {
        Err(error) if given.is_none() => {
            journal::warn(&format!(
                "cannot listen on {address} yet ({error}); each session still has a port of its own"
            ));
            None
        }
        bound => Some(bound.with_context(|| {
            format!("cannot listen on {address}; choose another address with --listen")
        })?),
    };
    if !address.ip().to_canonical().is_loopback() {
        journal::warn(&format!(
            "anyone who can reach {address} can read the newest session of any user, unencrypted and without a password"
        ));
    }
    let service = service.clone();
    thread::Builder::new()
        .name("viewer port".into())
        .spawn(move || {
            let listener = loop {
                if let Some(listener) = listener.take().or_else(|| bind(&service).ok()) {
                    break listener;
                }
                thread::sleep(RETRY_INTERVAL);
            };
            let mut last_logged: Option<(Instant, String)> = None;
            for viewer in listener.incoming() {
                let Ok(viewer) = viewer else {
                    thread::sleep(Duration::from_millis(100));
                    continue;
                };
                if let Err(error) = hand_over(&service, &viewer) {
                    let text = viewer::refuse(
                        &viewer,
                        HandshakeStatus::NotAvailable,
                        &format!("{error:#}"),
                    );
                    if last_logged.as_ref().is_none_or(|(when, last)| {
                        *last != text || when.elapsed() > REFUSAL_LOG_INTERVAL
                    }) {
                        journal::warn(&text);
                        last_logged = Some((Instant::now(), text));
                    }
                }
            }
        })?;
    Ok(())
}

fn hand_over(service: &Service, viewer: &TcpStream) -> Result<()> {
    let uid = viewer::local_user(viewer).context("cannot tell whose it is")?;
    let rights = match uid {
        Some(uid) => {
            let gid = owner::user(uid).map_or(u32::MAX, |user| user.gid.as_raw());
            Rights::of(&owner::account(uid, gid), service.config().access)?
        }
        None => Rights::Everything,
    };
    let newest = service.sessions.visible(rights).pop();
    let newest = newest
        .with_context(|| format!("there is no session that user {} may see", uid.unwrap_or(0)))?;
    newest.worker.order(&Order::Viewer {}, &[viewer.as_fd()])
}
