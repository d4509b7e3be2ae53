//! One recording in the report, every export and the viewer, each as stacks with their times.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tracyd_test_support::readers::perfetto_script;
use tracyd_test_support::{FoldedStack, Process, Sandbox};

use super::clients::replay;
use super::profile::{text, tracyd};

/// The names that some time is shown under: functions, and whatever tells of the process.
struct Row {
    names: Vec<String>,
    ns: f64,
}

/// The stacks and times that the report, each export and the viewer show for one recording.
pub struct Views {
    pub report: Value,
    period_ns: f64,
    views: Vec<(&'static str, Vec<Row>)>,
}

impl Views {
    pub fn of(sandbox: &Sandbox, recording: &Path) -> Self {
        let tracyd = tracyd(sandbox);
        let report = tracyd.report(recording);
        let period_ns = report["session"]["sampling_period_ns"].as_f64().unwrap();
        for name in ["it.svg", "it.pb.gz", "it.pftrace"] {
            Process::spawn(&mut tracyd.command(&["export", text(recording), "-o", name])).success();
        }
        let counted = |stacks: Vec<FoldedStack>| -> Vec<Row> {
            let row = |it: FoldedStack| Row {
                names: [vec![it.thread, it.process], it.frames].concat(),
                ns: it.count as f64 * period_ns,
            };
            stacks.into_iter().map(row).collect()
        };
        let views = vec![
            ("report", of_report(&report)),
            ("folded", counted(tracyd.folded(recording))),
            ("svg", of_svg(&sandbox.path("it.svg"), period_ns)),
            ("pprof", of_pprof(sandbox, "it.pb.gz")),
            ("perfetto", counted(perfetto_stacks(sandbox, "it.pftrace"))),
            ("viewer", of_viewer(sandbox, recording)),
        ];
        Self {
            report,
            period_ns,
            views,
        }
    }

    /// In every view, the time under any of these functions is the truth within sampling error.
    #[track_caller]
    pub fn assert_time(&self, functions: &[&str], pid: Option<u64>, truth_ns: u64) {
        let truth = truth_ns as f64;
        // A virtual CPU that is held up misses ticks, and its clocks disagree by a few percent.
        let error = 4.5 * (truth * self.period_ns).sqrt() + 0.06 * truth;
        assert!(error < 0.9 * truth, "{truth_ns} ns are too few to tell");
        let names_pid = |name: &String, pid: u64| {
            (name.split(|c: char| !c.is_ascii_digit())).any(|it| it == pid.to_string())
        };
        for (view, rows) in &self.views {
            let chosen = rows.iter().filter(|row| {
                row.names.iter().any(|it| functions.contains(&&**it))
                    && pid.is_none_or(|pid| row.names.iter().any(|it| names_pid(it, pid)))
            });
            let shown: f64 = chosen.map(|row| row.ns).sum();
            assert!(
                (shown - truth).abs() <= error,
                "{view} has {:.0} ms in {functions:?}, for {:.0}: {}",
                shown / 1e6,
                truth / 1e6,
                self.report["samples"]
            );
        }
    }
}

pub fn perfetto_stacks(sandbox: &Sandbox, trace: &str) -> Vec<FoldedStack> {
    let mut read = perfetto_script(sandbox, "perfetto_stacks.py");
    let folded = Process::spawn(read.arg(trace)).success().stdout;
    folded.lines().map(FoldedStack::parse).collect()
}

fn of_report(report: &Value) -> Vec<Row> {
    // A root has no time of its own, so it may rank below a hundred functions that do.
    let lists = ["functions", "callers"].map(|list| report[list].as_array().unwrap());
    let [functions, callers] = lists;
    let others = callers.iter().filter(|it| !functions.contains(it));
    let row = |it: &Value| Row {
        names: vec![
            it["function"].as_str().unwrap().into(),
            it["pid"].to_string(),
        ],
        ns: it["total_ns"].as_f64().unwrap(),
    };
    functions.iter().chain(others).map(row).collect()
}

/// Each box, with the name of the thread's box below it.
fn of_svg(path: &Path, period_ns: f64) -> Vec<Row> {
    let svg = fs::read_to_string(path).unwrap();
    let boxes = Vec::from_iter(svg.split("<g><title>").skip(1).map(|it| {
        let number = |key: &str| -> u64 {
            let value = it.split(key).nth(1).unwrap().split('"').next();
            value.unwrap().parse().unwrap()
        };
        let title = it.split("</title>").next().unwrap();
        let (name, start) = (title.rsplit_once(" (").unwrap().0, number("fg:x=\""));
        (name, start..start + number("fg:w=\""), number(" y=\""))
    }));
    let all_y = boxes.iter().map(|it| it.2).max();
    let threads_y = boxes
        .iter()
        .map(|it| it.2)
        .filter(|&y| Some(y) < all_y)
        .max();
    let rows = boxes.iter().map(|(name, extent, _)| {
        let mut threads = boxes.iter().filter(|it| Some(it.2) == threads_y);
        let thread = threads.find(|it| it.1.contains(&extent.start)).unwrap();
        Row {
            names: vec![name.to_string(), format!("on {}", thread.0)],
            ns: (extent.end - extent.start) as f64 * period_ns,
        }
    });
    rows.collect()
}

fn of_pprof(sandbox: &Sandbox, profile: &str) -> Vec<Row> {
    let args = ["tool", "pprof", "-traces", "-unit=ns", profile];
    let traces = sandbox.spawn("go", &args).success().stdout;
    let rows = traces.split("-----------+").skip(1).filter_map(|trace| {
        // The labels come first, and then the time with the innermost function.
        let mut lines = trace.lines().skip(1).map(str::trim);
        let (ns, leaf) = lines.find_map(|it| {
            let (ns, leaf) = it.split_once("ns ")?;
            Some((ns.parse().ok()?, leaf.trim()))
        })?;
        let names = [leaf].into_iter().chain(lines).map(String::from).collect();
        Some(Row { names, ns })
    });
    rows.collect()
}

fn of_viewer(sandbox: &Sandbox, recording: &Path) -> Vec<Row> {
    let model = replay(&tracyd(sandbox), recording);
    let mut rows = Vec::new();
    for thread in model.threads.values() {
        let pid = model.schedules.get(&thread.id).and_then(|it| it.pid);
        rows.extend(thread.samples.iter().map(|sample| {
            Row {
                names: (sample.stack.functions().into_iter().map(String::from))
                    .chain(pid.map(|pid| pid.to_string()))
                    .collect(),
                ns: model.welcome.sampling_period as f64,
            }
        }));
    }
    rows
}
