//! Finds the reason that a dying program, or the kernel, gave.

use std::sync::Arc;

use tracyd_ebpf::{MessagePages, SignalFacts};
use tracyd_recording::{CrashMessage, MessageKind, ModuleId};
use tracyd_symbolize::{AbortMessage, AbortedProcess, SavedStack};

use crate::process::mappings::Code;

/// Returns the message that the signal itself carries.
pub fn of_signal(facts: &SignalFacts) -> Option<CrashMessage> {
    let (number, architecture) = facts.refused_call()?;
    Some(CrashMessage {
        kind: MessageKind::Seccomp,
        text: tracyd_sys::system_calls::describe(number, architecture),
    })
}

/// Returns a job that finds the message of an abort. The job reads the program's files.
pub fn of_abort(
    code: &Code,
    stack: Arc<SavedStack<ModuleId>>,
    pages: &MessagePages,
) -> impl FnOnce() -> Option<CrashMessage> + use<> {
    let process = AbortedProcess {
        stack,
        modules: code.images(),
        pages: pages.pages().map(|it| (it.0, it.1.to_vec())).collect(),
        abort_message: pages.abort_message,
        exception: pages.exception,
        caught_as: pages.caught_as,
    };
    move || {
        let (kind, text) = match process.message()? {
            AbortMessage::Library(text) => (MessageKind::Abort, text),
            AbortMessage::Exception(text) => (MessageKind::Exception, text),
            AbortMessage::Panic(text) => (MessageKind::Panic, text),
        };
        Some(CrashMessage { kind, text })
    }
}
