//! What the Tracy viewer gets from a real session or a replay.

mod peers;
mod symbol_view;
mod timeline;
