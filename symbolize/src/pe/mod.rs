//! The tables of PE images: their functions, their unwind data and their names.

mod exports;
mod functions;
mod names;

pub(crate) use self::exports::Exports;
pub(crate) use self::functions::Function;
pub(crate) use self::names::symbol_at;
