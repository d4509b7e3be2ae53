//! Every thread's stack, when a program crashes or when `tracyd stacks` asks for it.

mod gdb;
mod messages;
mod reports;
mod stacks;
mod variables;
mod viewer;
