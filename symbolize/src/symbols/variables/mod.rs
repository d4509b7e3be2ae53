//! The arguments and scalar locals of a stack's frames.
//!
//! [`Symbols::scopes`](crate::Symbols::scopes) takes from one module's DWARF all that it says of one
//! place. [`SavedStack::variables`](crate::SavedStack::variables) then evaluates that for all frames
//! together, since a value may depend on the caller, which may lie in another module.

mod entries;
mod evaluate;
mod program;
mod scalar;
mod scopes;

pub(super) use self::entries::EntryReader;
pub use self::evaluate::{NoValue, Variable};
pub use self::scopes::Scopes;
