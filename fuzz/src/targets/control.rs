//! Whatever comes over a control socket is refused, or is a message that can be passed on intact.
//!
//! The input is a byte that picks the listener, and what its peer sends after two descriptors.

use std::io::{ErrorKind, IoSlice, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracyd_broker::{BrokerClient, serve};
use tracyd_control::worker::WorkerEvent;
use tracyd_control::{Call, Reply, SessionCommand};
use tracyd_sys::ipc::channel;

use super::input::memory_file;

/// Low, so that inputs pass it.
const MAX_MESSAGE_BYTES: usize = 2000;

pub fn run(input: &[u8]) -> u64 {
    let Some((&listener, bytes)) = input.split_first() else {
        return 0;
    };
    let (mut peer, socket) = UnixStream::pair().unwrap();
    let file = memory_file(&[]);
    let rights = [file.as_raw_fd(); 2];
    // A broker takes only one.
    let rights = [ControlMessage::ScmRights(
        &rights[usize::from(listener % 5 == 4)..],
    )];
    let space = [IoSlice::new(b" ")];
    sendmsg::<()>(peer.as_raw_fd(), &space, &rights, MsgFlags::empty(), None).unwrap();
    peer.write_all(bytes).unwrap();
    peer.shutdown(Shutdown::Write).unwrap();
    match listener % 5 {
        0 => receive_all::<Call>(socket),
        1 => receive_all::<SessionCommand>(socket),
        2 => receive_all::<Reply>(socket),
        3 => receive_all::<WorkerEvent>(socket),
        _ => {
            // Nobody reads the responses, and nothing is behind the broker.
            socket.set_nonblocking(true).unwrap();
            let broker = BrokerClient::new(UnixStream::pair().unwrap().0.into());
            serve(socket.into(), &broker).is_ok().into()
        }
    }
}

fn receive_all<T: Serialize + DeserializeOwned>(socket: UnixStream) -> u64 {
    let (mut receiver, mut count) = (channel(socket).1.limit(MAX_MESSAGE_BYTES, 2, None), 0);
    loop {
        let message = match receiver.receive::<T>() {
            Ok(Some((message, _))) => message,
            Ok(None) => return count,
            Err(error) => {
                assert!(matches!(
                    error.kind(),
                    ErrorKind::InvalidData | ErrorKind::UnexpectedEof
                ));
                return count;
            }
        };
        let sent = serde_json::to_string(&message).unwrap();
        let again: T = serde_json::from_str(&sent).unwrap();
        assert_eq!(serde_json::to_string(&again).unwrap(), sent);
        count += 1;
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let debug = r#"{"directories":["/d"],"debuginfod":{"urls":["u"],"cache":"/c","timeout_s":1}}"#;
    let progress = r#""samples":1,"zones":2,"lost":3,"viewers":4"#;
    let stored = r#"{"id":"a","unix_seconds":1,"pid":2,"uid":3,"real_uid":4,"exe":"e","unit":null,
        "headline":"h\u00e9\n","repeats":0,"recording":"/r"}"#;
    let job = format!(
        r#"{{"name":"n","selection":{{"cgroup":"/c"}},"rate":99,"duration_ns":1,"buffer_bytes":2,
        "max_file_bytes":3,"client":"auto","background":true,"has_guardian":false,"debug":{debug},
        "owner":{{"uid":1,"gid":2,"groups":[3]}}}}"#
    );
    let status = format!(
        r#"{{"version":"1","address":"[::1]:8086","watching":true,"saved":[{stored}],"sessions":[
        {{"id":1,"name":"n","pids":[2],"uid":3,"address":"127.0.0.1:8106","port":8106,"rate":4,
        "from_rule":false,"worker_pid":5,"seconds":6,{progress}}}]}}"#
    );
    #[rustfmt::skip]
    let messages: [(u8, &str, &str); 31] = [
        (0, "Record", &job),
        (0, "Stacks", &format!(r#"{{"debug":{debug}}}"#)),
        (0, "Status", "{}"),
        (0, "Save", r#"{"session":1}"#),
        (0, "Detach", r#"{"session":1}"#),
        (0, "Crashes", r#"{"id":"a"}"#),
        (1, "Begin", "{}"),
        (1, "Answer", r#"{"yes":true}"#),
        (1, "Stop", "{}"),
        (1, "Viewer", "{}"),
        (1, "Follow", r#"{"pids":[1,2]}"#),
        (2, "Started", r#"{"session":1,"shared_address":"127.0.0.1:8086"}"#),
        (2, "Notice", r#"{"text":"t"}"#),
        (2, "Crashed", r#"{"pid":1,"headline":"h","text":null,"hung_in":11}"#),
        (2, "Progress", &format!("{{{progress}}}")),
        (2, "Recorded", r#"{"summary":"s","file_error":"e"}"#),
        (2, "Stacks", r#"{"text":"t","json":"{}"}"#),
        (2, "Status", &status),
        (2, "Stored", stored),
        (2, "Failed", r#"{"message":"m"}"#),
        (3, "Alive", &format!("{{{progress}}}")),
        (3, "Exec", r#"{"pid":1}"#),
        (3, "Crash", r#"{"pid":1,"facts":{"exe":"e","name":"n","cgroup":"/","uid":1,"real_uid":1,
            "plain_user":[1,1]},"signal":11,"out_of_memory":false,"headline":"h"}"#),
        (3, "Slow", r#"{"pid":1,"name":"n","headline":"h"}"#),
        (4, "Follow", r#"{"pids":[1]}"#),
        (4, "Inspect", r#"{"pid":1}"#),
        (4, "Open", r#"{"pid":1,"part":{"Mapping":{"start":1,"end":2}}}"#),
        (4, "Open", r#"{"pid":1,"part":{"Proc":"maps"}}"#),
        (4, "KernelSymbols", "{}"),
        (4, "OpenProgram", r#"{"path":"/p"}"#),
        (4, "ShareClient", r#"{"pid":1,"port":2,"greeting":[3]}"#),
    ];
    let seed = |(listener, name, parameters): (u8, &str, &str)| {
        let key = ["method", "method", "reply", "event", "method"][listener as usize];
        let text = format!(r#"{{"{key}":"{name}","parameters":{parameters},"descriptors":1}}"#);
        [&[listener], text.as_bytes(), b"\0"].concat()
    };
    messages.map(seed).into()
}
