//! Keeps what a client says only once, for the sessions that join later.

use std::collections::BTreeMap;
use std::mem;

use foldhash::HashSet;
use tracyd_protocol::Item;

/// This bounds the relay's memory, at about 838,000 locks. Further set-up is not kept, which is
/// logged, and a later session reports its use as faults.
const MAX_BYTES: usize = 128 << 20;
const ENTRY_BYTES: usize = 160;
/// This bounds the threads that are remembered to be between a payload and its event, as the
/// decoder's limit does. Further ones are not remembered.
const MAX_INTERRUPTED_THREADS: usize = 1024;

/// The subject of a kept item. Items are replayed in the order of these variants.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SetupKey {
    AppInfo(u64),
    Parameter(u32),
    Plot(u64),
    Section(u16),
    Lock(u32),
    LockName(u32),
    Gpu(u8),
    GpuName(u8),
    GpuAnnotation(u8, i64),
    /// The fiber that this thread is running.
    Fiber(u32),
}

/// The locks, contexts and settings that a client has announced so far.
#[derive(Default)]
pub struct ClientSetup {
    /// The number of marks in the main frame set so far.
    pub frames: u64,
    pub has_overflowed: bool,
    /// The kept items, each with the string that goes before it.
    items: BTreeMap<SetupKey, (Option<Vec<u8>>, Item<'static>)>,
    bytes: usize,
    app_infos: u64,
    string: Vec<u8>,
    thread: Option<u32>,
    /// Whether the last item was a payload, whose event is still to come.
    is_pending: bool,
    /// The other threads that are between a payload and its event.
    interrupted: HashSet<u32>,
}

impl ClientSetup {
    /// Whether a stream can begin here.
    pub fn is_between_events(&self) -> bool {
        !self.is_pending && self.interrupted.is_empty()
    }

    pub fn replay(&self, mut push: impl FnMut(&Item)) {
        for (string, item) in self.items.values() {
            if let Some(string) = string {
                push(&Item::SingleString(string));
            }
            push(item);
        }
        if let Some(thread) = self.thread {
            push(&Item::ThreadContext { thread });
        }
    }

    #[inline(always)]
    pub fn note(&mut self, item: &Item) {
        let was_pending = mem::take(&mut self.is_pending);
        if !matches!(item, Item::ZoneBegin { .. } | Item::ZoneEnd { .. }) {
            self.note_other(item, was_pending);
        }
    }

    #[rustfmt::skip]
    fn note_other(&mut self, item: &Item, was_pending: bool) {
        match *item {
            Item::ThreadContext { thread } => {
                let old = self.thread.replace(thread);
                if was_pending && self.interrupted.len() < MAX_INTERRUPTED_THREADS {
                    self.interrupted.extend(old);
                }
                self.is_pending = self.interrupted.remove(&thread);
            }
            Item::SingleString(bytes) => {
                bytes.clone_into(&mut self.string);
                self.is_pending = true;
            }
            Item::SourceLocationPayload { .. } | Item::CallstackPayload(_) | Item::CallstackAllocPayload(_)
            | Item::MemNamePayload { .. } | Item::FrameImageData(_) | Item::Callstack | Item::CallstackAlloc
            | Item::CallstackSerial | Item::ZoneValidation { .. } => self.is_pending = true,
            Item::KeepAlive | Item::SysTime { .. } | Item::ThreadGroupHint { .. } => self.is_pending = was_pending,

            Item::FrameMark { name: 0, .. } => self.frames += 1,
            Item::AppInfo { time } => {
                self.app_infos += 1;
                self.keep_with_string(SetupKey::AppInfo(self.app_infos), Item::AppInfo { time });
            }
            Item::ParamSetup { index, name, kind, value } => self.keep(SetupKey::Parameter(index), None, Item::ParamSetup { index, name, kind, value }),
            Item::PlotConfig { name, format, step, fill, color } => self.keep(SetupKey::Plot(name), None, Item::PlotConfig { name, format, step, fill, color }),
            Item::SectionSetup { category } => self.keep_with_string(SetupKey::Section(category), Item::SectionSetup { category }),

            Item::LockAnnounce { id, time, location, shared } => self.keep(SetupKey::Lock(id), None, Item::LockAnnounce { id, time, location, shared }),
            Item::LockName { id } if self.items.contains_key(&SetupKey::Lock(id)) => self.keep_with_string(SetupKey::LockName(id), Item::LockName { id }),
            Item::LockTerminate { id, .. } => {
                self.forget(SetupKey::Lock(id));
                self.forget(SetupKey::LockName(id));
            }

            Item::GpuNewContext { cpu_time, gpu_time, thread, period, context, calibrated, api } if !self.items.contains_key(&SetupKey::Gpu(context)) => {
                self.keep(SetupKey::Gpu(context), None, Item::GpuNewContext { cpu_time, gpu_time, thread, period, context, calibrated, api });
            }
            // A calibration is relative to the one before, so the context begins at the latest.
            Item::GpuCalibration { gpu_time: gpu, cpu_time: cpu, context, .. } | Item::GpuTimeSync { gpu_time: gpu, cpu_time: cpu, context } => {
                if let Some((_, Item::GpuNewContext { cpu_time, gpu_time, .. })) = self.items.get_mut(&SetupKey::Gpu(context)) {
                    (*cpu_time, *gpu_time) = (cpu, gpu);
                }
            }
            Item::GpuContextName { context } => self.keep_with_string(SetupKey::GpuName(context), Item::GpuContextName { context }),
            Item::GpuAnnotationName { note, context } => self.keep_with_string(SetupKey::GpuAnnotation(context, note), Item::GpuAnnotationName { note, context }),

            Item::FiberEnter { time, fiber, thread, group } => self.keep(SetupKey::Fiber(thread), None, Item::FiberEnter { time, fiber, thread, group }),
            Item::FiberLeave { thread, .. } => self.forget(SetupKey::Fiber(thread)),
            _ => {}
        }
    }

    fn keep_with_string(&mut self, key: SetupKey, item: Item<'static>) {
        self.keep(key, Some(self.string.clone()), item);
    }

    fn keep(&mut self, key: SetupKey, string: Option<Vec<u8>>, item: Item<'static>) {
        self.forget(key);
        if self.bytes < MAX_BYTES {
            self.bytes += cost(string.as_deref());
            self.items.insert(key, (string, item));
        } else {
            self.has_overflowed = true;
        }
    }

    fn forget(&mut self, key: SetupKey) {
        if let Some((string, _)) = self.items.remove(&key) {
            self.bytes -= cost(string.as_deref());
        }
    }
}

fn cost(string: Option<&[u8]>) -> usize {
    ENTRY_BYTES + string.map_or(0, <[u8]>::len)
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn a_set_up_that_does_not_fit_is_cut_and_marked() {
        let mut setup = ClientSetup::default();
        for _ in 0..2100 {
            setup.note(&Item::SingleString(&[b'x'; 65_000]));
            setup.note(&Item::AppInfo { time: 1 });
        }
        assert_eq!(setup.items.len(), MAX_BYTES.div_ceil(ENTRY_BYTES + 65_000));
        assert!(setup.has_overflowed);
    }
}
