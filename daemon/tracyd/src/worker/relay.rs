//! The worker that holds one Tracy client's connection. It has no broker and no probes.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use tracyd_control::worker::{HEARTBEAT, WorkerEvent};
use tracyd_control::{Progress, SessionCommand};
use tracyd_sys::ipc::{Receiver, Sender};
use tracyd_tracy_ingest::Relay;

use crate::session::caller::read_commands;

pub fn run(
    greeting: &[u8],
    descriptors: Vec<OwnedFd>,
    events: Sender,
    commands: Receiver,
) -> Result<()> {
    let [client, process, first_subscriber] = <[OwnedFd; 3]>::try_from(descriptors)
        .map_err(|_| anyhow!("the service passed too few descriptors"))?;
    let mut relay = Relay::new(client.into(), greeting, process.into())?;
    relay.admit(first_subscriber.into());

    let ((inbox, received), (waker, mut wake_ups)) = (mpsc::channel(), UnixStream::pair()?);
    wake_ups.set_nonblocking(true)?;
    // The reading thread ends with the service, and a socket whose peer has closed would wake the
    // relay without end.
    let _waker = waker.try_clone()?;
    read_commands(commands, move |command| {
        let _ = inbox.send(command);
        let _ = (&waker).write(&[0]);
    });
    let mut next_heartbeat = Instant::now();
    let mut told = HashSet::new();
    while !relay.is_done() {
        for text in relay.passed_limits().filter(|&text| told.insert(text)) {
            let _ = events.send(&WorkerEvent::Notice { text: text.into() });
        }
        if Instant::now() >= next_heartbeat {
            next_heartbeat = Instant::now() + HEARTBEAT;
            let _ = events.send(&WorkerEvent::Alive(Progress::default()));
        }
        let _ = wake_ups.read(&mut [0; 64]);
        for command in received.try_iter() {
            match command {
                Some((SessionCommand::Subscriber {}, sockets)) => {
                    sockets.into_iter().for_each(|it| relay.admit(it.into()));
                }
                None | Some((SessionCommand::Stop {}, _)) => relay.stop(),
                Some(_) => {}
            }
        }
        relay.step(wake_ups.as_fd(), HEARTBEAT);
    }
    Ok(())
}
