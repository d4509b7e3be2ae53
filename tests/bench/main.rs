//! Measures tracyd beside its peers. Arguments choose benchmarks by a part of their name.

mod complete;
mod crash;
mod live;
mod measure;
mod meter;
mod report;
mod sampling;
mod service;
mod stacks;
mod zones;

const BENCHMARKS: &[(&str, fn())] = &[
    ("sampling", sampling::at_ten_kilohertz),
    ("stacks", stacks::of_a_deadlock),
    ("service", service::with_the_packaged_rule),
    ("zones-in", zones::taken_in),
    ("zones-out", zones::served_to_a_viewer),
    ("zones-tenfold", zones::at_ten_times_the_size),
    ("live", live::to_a_viewer),
    ("report", report::of_many_zones),
    ("complete", complete::stacks_of_real_programs),
    ("crash", crash::two_hundred_threads),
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
