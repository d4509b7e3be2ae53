//! Tells repeats of one fault from other faults.

use std::collections::BTreeMap;

use foldhash::HashSet;

use super::{CrashFrame, CrashReport, DiagnosisReport};

/// A function that is on an overflowed stack this often is a part of the recursion.
const MIN_ROUNDS: usize = 8;

impl CrashReport {
    /// Returns a short text that crashes share if they have the same signal and the same stack in
    /// the crashed thread. Addresses, messages, values and the depth of a recursion do not count.
    pub fn signature(&self) -> String {
        let crashed = self.threads.iter().find(|thread| thread.crashed);
        let frames = crashed.map_or(&[][..], |thread| &thread.frames);
        let mut places = Vec::new();
        // A stack runs out at any place of the recursion, or in any function that it calls.
        if self.diagnosis == Some(DiagnosisReport::StackOverflow) {
            let mut counts = BTreeMap::<&str, usize>::new();
            frames
                .iter()
                .for_each(|it| *counts.entry(&it.function).or_default() += 1);
            let recurring = counts.into_iter().filter(|it| it.1 >= MIN_ROUNDS);
            places.extend(recurring.map(|it| it.0.to_owned()));
        }
        if places.is_empty() {
            let mut seen = HashSet::default();
            let all = frames.iter().map(|frame| self.place(frame));
            places.extend(all.filter(|place| seen.insert(place.clone())));
        }
        format!(
            "{:016x}",
            fnv(&format!("{}\n{}", self.signal, places.join("\n")))
        )
    }

    /// The offsets of generated code differ from run to run.
    fn place(&self, frame: &CrashFrame) -> String {
        let is_in_file = || self.modules.iter().any(|it| it.path == frame.module);
        match frame.line {
            0 if is_in_file() => format!("{} {:#x}", frame.function, frame.offset),
            0 if frame.function.contains("+0x") => frame.module.to_string(),
            line => format!("{} {}:{line}", frame.function, frame.file),
        }
    }
}

/// Signatures are stored, so the hash must be the same in every release.
fn fnv(text: &str) -> u64 {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, step)
}
