//! The form in which each kind of event gets its checks.

use super::output::Output;

/// The state of one kind of event, borrowed together with the output that all kinds share. The
/// module of each kind implements this for its own `State`.
pub struct Checker<'a, State> {
    pub(super) out: &'a mut Output,
    pub(super) state: &'a mut State,
}
