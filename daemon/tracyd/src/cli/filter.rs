//! The options that choose a part of a recording.

use clap::Args;
use tracyd_common::units::parse_duration;
use tracyd_report::Filter;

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
    #[arg(long)]
    off_cpu: bool,
}

impl From<FilterOptions> for Filter {
    fn from(options: FilterOptions) -> Self {
        Self {
            processes: options.process,
            threads: options.thread,
            from_ns: options.from,
            to_ns: options.to,
            zone: options.zone,
            off_cpu: options.off_cpu,
        }
    }
}

fn parse_offset(text: &str) -> Result<u64, String> {
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    if number.trim().parse() == Ok(0.0) {
        return Ok(0);
    }
    Ok(u64::try_from(parse_duration(text)?.as_nanos()).unwrap_or(u64::MAX))
}
