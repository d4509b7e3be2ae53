//! `export`, which converts a recording for another tool.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use tracyd_report::{Export, Filter, Scope};

use super::filter::FilterOptions;
use super::output::write_result;
use super::progress::while_reading;
use super::read::{ensure_distinct, with_recording};
use super::tracy_file;

/// The options of `export`.
#[derive(Debug, Args)]
pub struct ExportOptions {
    /// The recording
    file: PathBuf,
    /// [default: by the extension of OUT; folded on standard output]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// Where to write; - is standard output
    #[arg(short, long, value_name = "OUT", default_value = "-")]
    output: PathBuf,
    #[command(flatten)]
    filter: FilterOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Format {
    /// One page with the findings, a timeline and flame graphs, for any browser (.html)
    Html,
    /// One line per stack, for flame graph tools (.folded, .txt)
    Folded,
    /// A flame graph that zooms and searches in a browser (.svg)
    Svg,
    /// A profile for pprof and the services that take its format (.pb.gz, .pprof)
    Pprof,
    /// The request that the service sends to an OpenTelemetry backend (.otlp)
    Otlp,
    /// A timeline for Perfetto (.pftrace, .perfetto-trace, .perfetto)
    Perfetto,
    /// A profile for the Firefox Profiler (.json, .json.gz)
    Firefox,
    /// Tracy's own format, which takes tracy-capture on the PATH (.tracy)
    Tracy,
}

const ENDINGS: [(&str, Format); 15] = [
    (".otlp", Format::Otlp),
    (".html", Format::Html),
    (".htm", Format::Html),
    (".json", Format::Firefox),
    (".json.gz", Format::Firefox),
    (".tracy", Format::Tracy),
    (".folded", Format::Folded),
    (".txt", Format::Folded),
    (".svg", Format::Svg),
    (".pb.gz", Format::Pprof),
    (".pprof", Format::Pprof),
    (".pprof.gz", Format::Pprof),
    (".pftrace", Format::Perfetto),
    (".perfetto-trace", Format::Perfetto),
    (".perfetto", Format::Perfetto),
];

pub fn export(options: ExportOptions) -> Result<()> {
    let (file, output) = (&options.file, &options.output);
    let is_stdout = output == Path::new("-");
    let default = || is_stdout.then_some(Format::Folded).or(format_of(output));
    let format = options.format.or_else(default).with_context(|| {
        format!(
            "the name {} gives no format; end it in .html, .svg, .folded, .pb.gz, .otlp, .pftrace, .json.gz or .tracy, or use --format",
            output.display()
        )
    })?;
    let is_text = matches!(
        format,
        Format::Folded | Format::Svg | Format::Html | Format::Firefox
    );
    ensure!(
        is_text || !(is_stdout && io::stdout().is_terminal()),
        "this format is binary, and the output is a terminal; name a file with -o"
    );
    let filter = Filter::from(options.filter);
    let format = match format {
        Format::Folded => tracyd_report::Format::Folded,
        Format::Svg => tracyd_report::Format::Svg,
        Format::Pprof => tracyd_report::Format::Pprof,
        Format::Otlp => tracyd_report::Format::Otlp,
        Format::Perfetto => tracyd_report::Format::Perfetto,
        Format::Html => tracyd_report::Format::Html,
        Format::Firefox
            if output
                .extension()
                .is_some_and(|it| it.eq_ignore_ascii_case("gz")) =>
        {
            tracyd_report::Format::FirefoxGzip
        }
        Format::Firefox => tracyd_report::Format::Firefox,
        Format::Tracy => {
            ensure!(
                filter == Filter::default(),
                "a .tracy file holds the whole recording; drop the filters"
            );
            ensure_distinct(file, output)?;
            return with_recording(file, |it| {
                while_reading(&[it], || tracy_file::export(it, output))
            });
        }
    };
    with_recording(file, |recording| {
        ensure_distinct(file, output)?;
        let read = [recording];
        let scope = while_reading(&read, || Scope::new(recording, &filter))?;
        let export = while_reading(&read, || Export::new(&scope, format))?;
        let write = || write_result(output, |out| export.write(out));
        match is_stdout && is_text {
            true => write(),
            false => while_reading(&read, write),
        }
    })
}

fn format_of(output: &Path) -> Option<Format> {
    let name = output.to_string_lossy().to_lowercase();
    let found = ENDINGS.iter().find(|(ending, _)| name.ends_with(ending));
    found.map(|&(_, format)| format)
}
