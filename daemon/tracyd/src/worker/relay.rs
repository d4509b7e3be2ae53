//! The worker that holds one Tracy client's connection. It has no door and no probes.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use tracyd_control::worker::{HEARTBEAT, News};
use tracyd_control::{Order, Progress};
use tracyd_sys::ipc::{Receiver, Sender};
use tracyd_tracy_ingest::Keeper;

use crate::session::caller::read_orders;

pub fn run(
    greeting: &[u8],
    descriptors: Vec<OwnedFd>,
    news: Sender,
    orders: Receiver,
) -> Result<()> {
    let [client, process, first_guest] = <[OwnedFd; 3]>::try_from(descriptors)
        .map_err(|_| anyhow!("the service passed too few descriptors"))?;
    let mut keeper = Keeper::new(client.into(), greeting, process.into())?;
    keeper.admit(first_guest.into());

    let ((inbox, received), (button, mut bell)) = (mpsc::channel(), UnixStream::pair()?);
    bell.set_nonblocking(true)?;
    // The reader ends with the service, and a bell whose button has gone would ring for ever.
    let _button = button.try_clone()?;
    read_orders(orders, move |order| {
        let _ = inbox.send(order);
        let _ = (&button).write(&[0]);
    });
    let mut next_heartbeat = Instant::now();
    let mut told = HashSet::new();
    while !keeper.is_done() {
        for text in keeper.passed_limits().filter(|&text| told.insert(text)) {
            let _ = news.send(&News::Notice { text: text.into() });
        }
        if Instant::now() >= next_heartbeat {
            next_heartbeat = Instant::now() + HEARTBEAT;
            let _ = news.send(&News::Alive(Progress::default()));
        }
        let _ = bell.read(&mut [0; 64]);
        for order in received.try_iter() {
            match order {
                Some((Order::Guest {}, sockets)) => {
                    sockets.into_iter().for_each(|it| keeper.admit(it.into()));
                }
                None | Some((Order::Stop {}, _)) => keeper.stop(),
                Some(_) => {}
            }
        }
        keeper.step(bell.as_fd(), HEARTBEAT);
    }
    Ok(())
}
