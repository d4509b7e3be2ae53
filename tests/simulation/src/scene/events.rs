//! Short ways to write common events.

use tracyd_recording::*;

use super::constants::{SOURCE_FILE, START};

#[track_caller]
pub fn push(lane: &mut Lane, events: &[Event]) {
    for event in events {
        assert!(lane.push(event), "the recording refuses {event:?}");
    }
}

pub fn location(lane: &mut Lane, name: &str) -> LocationId {
    lane.intern_location(&Location {
        name: name.into(),
        function: "run".into(),
        file: SOURCE_FILE.into(),
        line: 7,
        color: 0x112233,
    })
}

pub fn begin(lane: &mut Lane, time: Time, thread: ThreadId, name: &str) {
    let location = location(lane, name);
    push(
        lane,
        &[Event::ZoneBegin {
            time,
            thread,
            location,
            stack: None,
        }],
    );
}

/// Writes a zone that lasts 10 ns.
pub fn zone(lane: &mut Lane, time: Time, thread: ThreadId, name: &str) {
    begin(lane, time, thread, name);
    push(
        lane,
        &[Event::ZoneEnd {
            time: time + 10,
            thread,
        }],
    );
}

pub fn switch(
    time: Time,
    cpu: u16,
    from: Option<ThreadId>,
    to: Option<ThreadId>,
) -> Event<'static> {
    Event::Switch {
        time,
        cpu,
        from,
        to,
        state: TaskState::Sleeping,
    }
}

/// Announces a Vulkan context whose ticks are nanoseconds since the session's start.
pub fn gpu_context(context: u8) -> Event<'static> {
    let event = GpuEvent::Context {
        time: START,
        gpu_time: 0,
        tick_ns: 1.0,
        thread: None,
        api: 2,
        calibrated: true,
    };
    Event::Gpu { context, event }
}

/// A zone that holds `query` and the next one.
pub fn gpu_zone(lane: &mut Lane, context: u8, time: Time, thread: ThreadId, query: u16) {
    let location = location(lane, "draw");
    let begin = GpuEvent::ZoneBegin {
        time,
        thread,
        query,
        location,
        stack: None,
    };
    let end = GpuEvent::ZoneEnd {
        time: time + 10,
        thread,
        query: query + 1,
    };
    push(
        lane,
        &[begin, end].map(|event| Event::Gpu { context, event }),
    );
}

pub fn gpu_time(context: u8, query: u16, gpu_time: i64) -> Event<'static> {
    Event::Gpu {
        context,
        event: GpuEvent::Time { query, gpu_time },
    }
}

/// A thread's wait for a lock, its hold and its release, all in one instant.
pub fn lock_use(time: Time, thread: ThreadId, shared: bool) -> [LockEvent<'static>; 3] {
    [
        LockEvent::Wait {
            time,
            thread,
            shared,
        },
        LockEvent::Obtain {
            time,
            thread,
            shared,
        },
        LockEvent::Release {
            time,
            thread,
            shared,
        },
    ]
}
