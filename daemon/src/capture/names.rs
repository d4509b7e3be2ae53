//! Gives frames their names, on a thread of its own: capture never waits for debug information.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use foldhash::HashMap;
use tracyd_recording::{Frame, ModuleId, Recording, SourceFrame, Symbol};
use tracyd_symbolize::{Image, Resolved, Symbols};

use super::kernel::Kernel;
use super::listings::{Catalog, SharedSymbols};
use crate::client::Notices;

const IDLE_WAIT: Duration = Duration::from_millis(50);

/// How the capture side hands over the images of its modules.
#[derive(Default)]
pub struct Images {
    pub listings: Arc<Catalog>,
    added: Mutex<Vec<(ModuleId, Arc<Image>)>>,
    retired: Mutex<Vec<ModuleId>>,
    pub kernel: OnceLock<Arc<Kernel>>,
}

impl Images {
    pub fn add(&self, module: ModuleId, image: Arc<Image>) {
        self.added.lock().unwrap().push((module, image));
    }

    /// No new frame will lie in this module.
    pub fn retire(&self, module: ModuleId) {
        self.retired.lock().unwrap().push(module);
    }
}

pub struct Namer {
    finishing: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Namer {
    /// A watcher is idle nearly always, so its thread works `only_on_call`.
    pub fn start(
        recording: Recording,
        images: Arc<Images>,
        notices: Arc<dyn Notices>,
        only_on_call: bool,
    ) -> std::io::Result<Self> {
        let finishing = Arc::new(AtomicBool::new(false));
        let is_finishing = finishing.clone();
        let thread = thread::Builder::new().name("names".into()).spawn(move || {
            let mut worker = Worker {
                recording,
                images,
                notices,
                modules: HashMap::default(),
            };
            while !is_finishing.load(Ordering::Acquire) {
                if only_on_call {
                    thread::park();
                }
                worker.name_new_frames(if only_on_call {
                    Duration::ZERO
                } else {
                    IDLE_WAIT
                });
            }
            worker.name_new_frames(Duration::ZERO);
        })?;
        Ok(Self { finishing, thread })
    }

    /// Unparking it is the call.
    pub fn thread(&self) -> thread::Thread {
        self.thread.thread().clone()
    }

    /// Returns when every frame so far has its names.
    pub fn finish(self) {
        self.finishing.store(true, Ordering::Release);
        self.thread.thread().unpark();
        // A panic has been printed, and the frames so far are still worth saving.
        let _ = self.thread.join();
    }
}

struct Worker {
    recording: Recording,
    images: Arc<Images>,
    notices: Arc<dyn Notices>,
    modules: HashMap<ModuleId, ModuleNames>,
}

struct ModuleNames {
    symbols: Arc<SharedSymbols>,
    problems_told: usize,
}

impl Worker {
    fn name_new_frames(&mut self, wait: Duration) {
        // In this order: a module is added before its frames, and retired after them.
        let retired = mem::take(&mut *self.images.retired.lock().unwrap());
        let frames = self.recording.take_unresolved_frames(wait);
        let added = mem::take(&mut *self.images.added.lock().unwrap());
        for (module, image) in added {
            let symbols = SharedSymbols::new(Symbols::new(&image));
            self.images.listings.add(module, &symbols);
            self.modules.insert(
                module,
                ModuleNames {
                    symbols,
                    problems_told: 0,
                },
            );
        }
        for (id, frame) in frames {
            let symbol = match self
                .images
                .kernel
                .get()
                .filter(|kernel| kernel.module == frame.module)
            {
                Some(kernel) => kernel.symbol(frame.offset),
                None => self.resolve(frame).map(to_symbol).unwrap_or_default(),
            };
            self.recording.set_symbol(id, symbol);
        }
        for module in retired {
            self.modules.remove(&module);
            self.images.listings.retire(module);
            self.recording.release(module);
        }
    }

    fn resolve(&mut self, frame: Frame) -> Option<Resolved> {
        let names = self.modules.get_mut(&frame.module)?;
        let mut symbols = names.symbols.lock();
        let resolved = symbols.resolve(frame.offset);
        for problem in &symbols.problems()[names.problems_told..] {
            let path = self
                .recording
                .module(frame.module)
                .map(|module| module.path)
                .unwrap_or_default();
            self.notices.tell(&format!("{path}: {problem}"));
            names.problems_told += 1;
        }
        resolved
    }
}

pub fn to_symbol(resolved: Resolved) -> Symbol {
    let frames = resolved.frames.into_iter().map(|frame| SourceFrame {
        function: frame.function.into(),
        file: frame.file.unwrap_or_default().into(),
        line: frame.line.unwrap_or(0),
    });
    Symbol {
        function_start: resolved.function_start,
        function_size: resolved.function_size,
        frames: frames.collect(),
    }
}
