//! The host's end of the conversation with `agent.sh`.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::libc::O_NONBLOCK;
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

/// What a terminal in the guest buffers, less the length that goes first.
const MAX_SCRIPT: usize = 4000;

/// The status and output of one script that ran in a guest.
pub struct Reply {
    pub status: i32,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// A pair of FIFOs that carries scripts to a guest and brings their replies back.
pub struct Channel {
    requests: File,
    replies: File,
    received: Vec<u8>,
}

impl Channel {
    /// Makes the FIFOs `BASE.in` and `BASE.out`, as qemu names them.
    pub fn create(base: &Path) -> Self {
        let [requests, replies] = ["in", "out"].map(|extension| {
            let path = base.with_extension(extension);
            mkfifo(&path, Mode::S_IRWXU).unwrap();
            File::options()
                .read(true)
                .write(true)
                .custom_flags(O_NONBLOCK)
                .open(path)
                .unwrap()
        });
        Self {
            requests,
            replies,
            received: Vec::new(),
        }
    }

    pub fn send(&mut self, script: &str) {
        assert!(
            script.len() <= MAX_SCRIPT,
            "give the guest a script this long as a file"
        );
        let request = format!("{}\n{script}", script.len());
        self.requests.write_all(request.as_bytes()).unwrap();
    }

    /// The next reply, if all of it has arrived.
    pub fn receive(&mut self) -> Option<Reply> {
        let error = self.replies.read_to_end(&mut self.received).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::WouldBlock);
        let header_length = self.received.iter().position(|&byte| byte == b'\n')?;
        let header = String::from_utf8_lossy(&self.received[..header_length]);
        let numbers: Vec<usize> = header.split(' ').map_while(|it| it.parse().ok()).collect();
        let [status, out, err] = numbers[..] else {
            panic!("the guest's agent said {header:?}");
        };
        let (stdout, stderr) = self.received[header_length + 1..]
            .get(..out + err)?
            .split_at(out);
        let reply = Reply {
            status: status as i32,
            stdout: stdout.to_vec(),
            stderr: stderr.to_vec(),
        };
        self.received.clear();
        Some(reply)
    }
}
