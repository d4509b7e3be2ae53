//! Every thread's stack, when a program crashes or when `tracyd stacks` asks for it.

mod gdb;
mod reports;
mod stacks;
mod viewer;
