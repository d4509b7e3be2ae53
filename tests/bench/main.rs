//! Measures tracyd beside its peers. Arguments choose benchmarks by a part of their name.

mod answers;
mod complete;
mod crash;
mod diff;
mod host;
mod kill;
mod large_host;
mod live;
mod measure;
mod memory;
mod meter;
mod profilers;
mod python;
mod report;
mod sampling;
mod samply;
mod service;
mod short_session;
mod stacks;
mod switches;
mod timed_calls;
mod zones;

const BENCHMARKS: &[(&str, fn())] = &[
    ("sampling", sampling::cost_to_the_profiler),
    ("short-session", short_session::of_twenty_milliseconds),
    ("slowdown", sampling::slowdown_of_the_program),
    ("pause", sampling::pause_of_a_sample),
    ("switches", switches::in_a_ping_pong),
    ("sizes", sampling::at_ten_times_the_size),
    ("large-host", large_host::fed_with_recorded_events),
    ("stacks", stacks::of_a_deadlock),
    ("service", service::with_the_packaged_rule),
    ("whole-host", host::with_a_thousand_processes),
    ("merge", report::merged),
    ("zones-in", zones::taken_in),
    ("zones-out", zones::served_to_a_viewer),
    ("zones-tenfold", zones::at_ten_times_the_size),
    ("timed-calls", timed_calls::beside_bpftrace),
    ("python", python::beside_py_spy),
    ("heap", memory::beside_heaptrack),
    ("growth", memory::cost_of_growth),
    ("heap-tenfold", memory::at_ten_times_the_allocations),
    ("live", live::to_a_viewer),
    ("report", report::of_many_zones),
    ("report-names", report::of_many_names),
    ("page", report::as_a_page),
    ("complete", complete::stacks_of_real_programs),
    ("first-stack", answers::first_named_stack),
    ("after-profile", answers::report_after_a_profile),
    ("crash", crash::two_hundred_threads),
    ("kill", kill::at_any_moment),
    ("diff", diff::on_a_loaded_machine),
];

fn main() {
    let wanted: Vec<String> = std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'))
        .collect();
    for (name, benchmark) in BENCHMARKS {
        if wanted.is_empty() || wanted.iter().any(|word| name.contains(word.as_str())) {
            println!("\n## {name}\n");
            benchmark();
        }
    }
}
