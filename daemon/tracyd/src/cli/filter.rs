//! The options that choose a part of a recording.

use clap::{Args, ValueEnum};
use tracyd_common::perf_event::PerfEvent;
use tracyd_common::units::parse_duration;
use tracyd_report::{Filter, Label, MemoryView, Weight};

/// The filters that `report`, `diff` and `export` share.
#[derive(Debug, Args)]
#[command(next_help_heading = "Filters")]
pub struct FilterOptions {
    /// Only this process; may be repeated
    #[arg(long, value_name = "PID|NAME")]
    process: Vec<String>,
    /// Only this thread, or the threads of this name; may be repeated
    #[arg(long, value_name = "TID|NAME")]
    thread: Vec<String>,
    /// Only the processes of this systemd unit; may be repeated
    #[arg(long, value_name = "NAME")]
    unit: Vec<String>,
    /// Only the processes in this cgroup and below it; may be repeated
    #[arg(long, value_name = "PATH")]
    cgroup: Vec<String>,
    /// Only the container whose id begins so; may be repeated
    #[arg(long, value_name = "ID")]
    container: Vec<String>,
    /// Only the Kubernetes pod whose UID begins so; may be repeated
    #[arg(long, value_name = "UID")]
    pod: Vec<String>,
    /// Only this host of a merged recording; may be repeated
    #[arg(long, value_name = "NAME")]
    host: Vec<String>,
    /// Only this long before the end, such as 1m
    #[arg(long, value_name = "TIME", value_parser = parse_offset, conflicts_with = "from")]
    last: Option<u64>,
    /// Only from this long after the start, such as 2s or 500ms
    #[arg(long, value_name = "TIME", value_parser = parse_offset)]
    from: Option<u64>,
    /// Only up to this long after the start
    #[arg(long, value_name = "TIME", value_parser = parse_offset)]
    to: Option<u64>,
    /// Only what threads did within zones of this name
    #[arg(long, value_name = "NAME")]
    zone: Option<String>,
    /// Weigh stacks by the time spent blocked in them, not by CPU time
    #[arg(long, group = "weight")]
    off_cpu: bool,
    /// Weigh stacks by the memory that they made the process grow by
    #[arg(long, group = "weight", value_name = "VIEW", ignore_case = true, num_args = 0..=1, require_equals = true, default_missing_value = "kept")]
    growth: Option<GrowthView>,
    /// Weigh stacks by the memory that they allocated; it needs `run --heap` or a Tracy client
    #[arg(long, group = "weight", value_name = "VIEW", ignore_case = true, num_args = 0..=1, require_equals = true, default_missing_value = "end")]
    heap: Option<HeapView>,
    /// Weigh stacks by this perf event, which the session has sampled
    #[arg(long, group = "weight", value_name = "NAME")]
    event: Option<PerfEvent>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum GrowthView {
    /// What is held at the peak or at the end, unless the code only churns (the default)
    Kept,
    /// What is held at the end, or at --to
    End,
    /// What is held at the process's peak
    Peak,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum HeapView {
    /// What is held at the end, or at --to (the default)
    End,
    /// What is held at the process's peak
    Peak,
    /// All that was allocated
    Total,
}

impl FilterOptions {
    fn weight(&self) -> Weight {
        let growth = self.growth.map(|view| match view {
            GrowthView::Kept => MemoryView::Kept,
            GrowthView::End => MemoryView::End,
            GrowthView::Peak => MemoryView::Peak,
        });
        let heap = self.heap.map(|view| match view {
            HeapView::End => MemoryView::End,
            HeapView::Peak => MemoryView::Peak,
            HeapView::Total => MemoryView::Total,
        });
        let event = self.event.as_ref().map(|it| Weight::Event(it.name.clone()));
        let other = growth
            .map(Weight::Growth)
            .or(heap.map(Weight::Heap))
            .or(event);
        other.unwrap_or(if self.off_cpu {
            Weight::OffCpu
        } else {
            Weight::Cpu
        })
    }
}

impl From<FilterOptions> for Filter {
    fn from(options: FilterOptions) -> Self {
        let weight = options.weight();
        let lists = [
            (Label::Unit, options.unit),
            (Label::Cgroup, options.cgroup),
            (Label::Container, options.container),
            (Label::Pod, options.pod),
            (Label::Host, options.host),
        ];
        Self {
            weight,
            labels: lists
                .into_iter()
                .filter(|(_, wanted)| !wanted.is_empty())
                .collect(),
            last_ns: options.last,
            processes: options.process,
            threads: options.thread,
            from_ns: options.from,
            to_ns: options.to,
            zone: options.zone,
        }
    }
}

pub fn parse_offset(text: &str) -> Result<u64, String> {
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    if number.trim().parse() == Ok(0.0) {
        return Ok(0);
    }
    Ok(u64::try_from(parse_duration(text)?.as_nanos()).unwrap_or(u64::MAX))
}
