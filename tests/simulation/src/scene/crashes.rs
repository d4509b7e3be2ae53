//! Builds crashes by hand.

use nix::libc::SIGSEGV;
use tracyd_recording::*;

use super::constants::START;
use super::recording::Scene;

/// The time of every crash that [`fault`] makes.
pub const AT: Time = START + 500;

pub fn at_stack(thread: ThreadId, stack: Result<StackId, NoStack>) -> ThreadStack {
    ThreadStack {
        thread,
        crashed: false,
        state: None,
        stack,
        waits_for: None,
    }
}

/// A write through a null pointer at these offsets.
pub fn fault(scene: &Scene, lane: &mut Lane, thread: ThreadId, offsets: &[u64]) -> Crash {
    let stack = scene.stack(lane, offsets, StackEnd::Complete);
    Crash {
        time: AT,
        process: scene.recording.thread(thread).unwrap().process,
        signal: SIGSEGV,
        code: 1,
        address: Some(8),
        diagnosis: Some(Diagnosis::NullPointer),
        killer: None,
        ending: Ending::Signal(SIGSEGV),
        registers: vec![("rip".into(), u64::MAX), ("rsp".into(), 16)],
        threads: vec![ThreadStack {
            crashed: true,
            ..at_stack(thread, Ok(stack))
        }],
        modules: vec![(scene.module, 0x5500_0000_0000)],
        details: Default::default(),
    }
}
