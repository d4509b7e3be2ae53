//! Samples, context switches, stacks and symbols of real programs.

mod churn;
mod debuginfod;
mod displaced_code;
mod interruptions;
mod jit;
mod jit_runtimes;
mod known_profiles;
mod limits;
mod mounts;
mod other_stacks;
mod overload;
mod parallel_unwinding;
mod perf_only;
mod pid_namespace;
mod sampling;
mod surroundings;
mod symbols;
mod unwinding;
mod waits;
mod wine;
