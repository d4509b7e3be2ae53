//! What a crash shows of the program's own data: its message and its variables.

use serde::{Deserialize, Serialize};
use tracyd_recording::{CrashMessage, MessageKind, NoValue, Variable};

/// The reason that the dying program or the kernel gave.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MessageReport {
    /// This is `abort`, `exception`, `panic` or `seccomp`.
    pub kind: String,
    pub text: String,
}

/// An argument or a local of one frame.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VariableReport {
    pub name: String,
    pub argument: bool,
    pub value: Option<String>,
    /// Without a value, this is `optimized_out`, `unavailable` or `not_scalar`.
    pub missing: Option<String>,
}

impl MessageReport {
    pub(super) fn of(message: &CrashMessage) -> Self {
        let kind = match message.kind {
            MessageKind::Abort => "abort",
            MessageKind::Exception => "exception",
            MessageKind::Panic => "panic",
            MessageKind::Seccomp => "seccomp",
        };
        Self {
            kind: kind.into(),
            text: message.text.clone(),
        }
    }

    /// Returns the text after words that say what it is. It may have several lines.
    pub fn sentence(&self) -> String {
        let label = match self.kind.as_str() {
            "exception" => "uncaught exception",
            "panic" => "panic",
            "seccomp" => "refused by seccomp",
            _ => "message",
        };
        format!("{label}: {}", self.text)
    }
}

impl VariableReport {
    pub(super) fn of(variable: &Variable) -> Self {
        let missing = variable.value.as_ref().err().map(|reason| match reason {
            NoValue::OptimizedOut => "optimized_out",
            NoValue::Unavailable => "unavailable",
            NoValue::NotScalar => "not_scalar",
        });
        Self {
            name: variable.name.clone(),
            argument: variable.is_argument,
            value: variable.value.clone().ok(),
            missing: missing.map(String::from),
        }
    }

    pub(super) fn text(&self) -> String {
        let value = match (&self.value, self.missing.as_deref()) {
            (Some(value), _) => value,
            (_, Some("optimized_out")) => "<optimized out>",
            (_, Some("not_scalar")) => "...",
            _ => "<unavailable>",
        };
        format!("{} = {value}", self.name)
    }
}
