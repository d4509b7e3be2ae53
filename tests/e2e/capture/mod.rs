//! Samples, context switches, stacks and symbols of real programs.

mod churn;
mod debuginfod;
mod interruptions;
mod jit;
mod known_profiles;
mod limits;
mod mounts;
mod overload;
mod parallel_unwinding;
mod perf_only;
mod pid_namespace;
mod sampling;
mod surroundings;
mod symbols;
mod unwinding;
mod waits;
