//! The frames of Python and Lua.

mod checks;
mod lua;
mod python;
mod real_programs;
