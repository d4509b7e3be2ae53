//! What all lanes share of one viewer: its threads, names and stacks.

use foldhash::HashSet;
use tracyd_protocol::{Item, Kind, MessageMetadata};
use tracyd_recording::{Recording, Severity, StackId, ThreadId};

use super::crash_queue::CrashQueue;
use super::names::ViewerNames;
use super::omissions::Omission;
use super::output::{Output, Ticks};
use super::processes::StackContext;
use super::stacks::ViewerStacks;
use super::threads::{TrackId, Tracks};

const DAEMON_MESSAGE_COLOR: u32 = 0xff_b0_40;

/// The timeline is the part of one viewer's state that all lanes share.
pub struct Timeline {
    pub recording: Recording,
    pub out: Output,
    pub threads: Tracks,
    pub names: ViewerNames,
    pub stacks: ViewerStacks,
    pub crashes: CrashQueue,
    pub issued: Issued,
    /// Frame sets whose names the viewer has yet to ask for. It would end without them, and then
    /// never show those sets.
    pub nameless_frame_sets: HashSet<u64>,
}

/// How many of each kind of id were given out. Lanes number these on their own, and the viewer
/// has one set.
#[derive(Default)]
pub struct Issued {
    pub locks: u32,
    pub sections: u32,
    pub section_categories: u16,
    pub parameters: u32,
    pub gpu_contexts: u16,
    pub main_frames: bool,
    pub live_allocations: usize,
}

impl Timeline {
    pub fn new(recording: Recording, out: Output) -> Self {
        Self {
            recording,
            out,
            threads: Tracks::default(),
            names: ViewerNames::default(),
            stacks: ViewerStacks::default(),
            crashes: CrashQueue::default(),
            issued: Issued::default(),
            nameless_frame_sets: HashSet::default(),
        }
    }

    #[inline]
    pub fn track(&mut self, thread: ThreadId) -> TrackId {
        self.threads.track(thread, &self.recording, &mut self.out)
    }

    pub fn actor(&mut self, thread: ThreadId) -> TrackId {
        self.threads.actor(thread, &self.recording, &mut self.out)
    }

    pub fn actor_tid(&mut self, thread: ThreadId) -> u32 {
        let track = self.actor(thread);
        self.threads[track].tid
    }

    /// Sends `stack` for the next event to take, by way of `carrier`. Returns whether there was
    /// one.
    #[inline]
    pub fn park_stack(&mut self, stack: Option<StackId>, carrier: Item) -> bool {
        if let Some(stack) = stack {
            self.stacks.send(
                stack,
                StackContext::default(),
                &self.recording,
                &mut self.out,
            );
            self.out.send(carrier);
        }
        stack.is_some()
    }

    pub fn message(
        &mut self,
        time: Ticks,
        track: TrackId,
        text: &str,
        color: Option<u32>,
        severity: Severity,
        stack: Option<StackId>,
    ) {
        self.threads.select(track, time, &mut self.out);
        let callstack = self.park_stack(stack, Item::Callstack);
        let metadata = metadata(severity);
        self.out.send_with_text(
            text,
            Item::Message {
                time,
                literal: None,
                color,
                metadata,
                callstack,
            },
        );
        self.threads.introduced(track, &mut self.out);
    }

    /// Shows a message of tracyd's own.
    pub fn say(&mut self, time: Ticks, severity: Severity, text: &str) {
        self.threads.select(TrackId::DAEMON, time, &mut self.out);
        self.out.send_string(&format!("tracyd: {text}"));
        let (color, metadata) = (Some(DAEMON_MESSAGE_COLOR), metadata(severity));
        self.out.send(Item::Message {
            time,
            literal: None,
            color,
            metadata,
            callstack: false,
        });
    }

    pub fn set_group(&mut self, thread: ThreadId, group: i32) -> Option<()> {
        self.out
            .require(Kind::ThreadGroupHint, Omission::OldThreadGroups)?;
        let track = self.track(thread);
        self.threads[track].group = Some(group);
        if self.threads[track].is_known {
            self.threads.introduced(track, &mut self.out);
        }
        Some(())
    }
}

fn metadata(severity: Severity) -> MessageMetadata {
    let level = match severity {
        Severity::Trace => 0,
        Severity::Debug => 1,
        Severity::Info => 2,
        Severity::Warning => 3,
        Severity::Error => 4,
        Severity::Fatal => 5,
    };
    MessageMetadata::new(0, level)
}
