//! Tests of growth, of the heap, of each process's usage, and of perf events.

mod events;
mod growth;
mod heap;
mod peers;
