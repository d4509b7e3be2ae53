//! Which tests run in which guests.

use std::path::Path;
use std::process::Command;

use tracyd_test_support::{Kernel, Process};

use self::Share::*;

/// The machines of the guest suite on which a test runs.
#[derive(Clone, Copy)]
pub enum Share {
    /// On all four machines.
    AllMachines,
    /// With one CPU on one kernel, and with eight on the other.
    EachKernel,
    /// On each kernel, with one CPU. Eight emulated ones take milliseconds to answer each other.
    OneCpu,
    /// On each kernel, with eight CPUs.
    SeveralCpus,
    /// Once, on 6.1. For tests of what tracyd does around the probes, where the risk is a call
    /// that an old kernel lacks.
    OldestKernel,
    /// Once, mostly on the newest kernel. For tests that ask nothing of it that others do not.
    AnyMachine,
    /// On no machine, for this reason.
    LeftOut(&'static str),
}

const NO_KERNEL: Share = LeftOut("it loads no probe");

const RATE: Share = LeftOut("it asserts a rate or a duration");

const SLOW_HANDLER: Share = LeftOut("Tracy's crash handler takes over 2 s, which counts as hung");

const SLOW: Share = LeftOut("it takes minutes under emulation");

const NO_TOOL: Share = LeftOut("it needs the package database or a compiler");

/// The longest entry that starts a test's name decides.
#[rustfmt::skip]
pub const PLAN: &[(&str, Share)] = &[
    ("", EachKernel),
    ("capture::churn::", OldestKernel),
    ("capture::churn::attach_covers_a_growing_crowd", RATE),
    ("capture::debuginfod::", NO_TOOL),
    ("capture::displaced_code::", EachKernel),
    ("capture::interruptions::", OldestKernel),
    ("capture::jit::", RATE),
    ("capture::jit_runtimes::", RATE),
    ("capture::known_profiles::", RATE),
    ("capture::limits::", AnyMachine),
    ("capture::limits::large_stacks_are_whole", OneCpu),
    ("capture::mounts::", EachKernel),
    ("capture::other_stacks::c_code", NO_TOOL),
    ("capture::other_stacks::pages_that", RATE),
    ("capture::overload::", RATE),
    ("capture::parallel_unwinding::", SeveralCpus),
    ("capture::perf_only::a_service_on_a_kernel", OldestKernel),
    ("capture::perf_only::stacks_are_whole_in_epilogues", RATE),
    ("capture::perf_only::threads_that_start_during", RATE),
    ("capture::perf_only::what_a_stopped_tracyd_misses", RATE),
    ("capture::pid_namespace::", OldestKernel),
    ("capture::pid_namespace::attach_and_stacks_inside", EachKernel),
    ("capture::sampling::a_chain_through_libc", AllMachines),
    ("capture::sampling::attach_finds_each_share", RATE),
    ("capture::sampling::debians_", AnyMachine),
    ("capture::sampling::name_and_mappings_change_at_exec", AllMachines),
    ("capture::sampling::ten_kilohertz_loses_nothing", RATE),
    ("capture::sampling::threads_and_children_that_start", OneCpu),
    ("capture::surroundings::", OldestKernel),
    ("capture::surroundings::a_signal_past", EachKernel),
    ("capture::symbols::", AnyMachine),
    ("capture::symbols::a_containers_own_program", OldestKernel),
    ("capture::symbols::a_jit_in_a_container", OldestKernel),
    ("capture::symbols::a_program_that_was_replaced", OldestKernel),
    ("capture::unwinding::", AnyMachine),
    ("capture::unwinding::luajit", RATE),
    ("capture::unwinding::musls_signal_frames", OldestKernel),
    ("capture::waits::a_wait_has_its_stack_and_waker", AllMachines),
    ("capture::wine::", NO_TOOL),
    ("cli::commands::", OldestKernel),
    ("cli::commands::ctrl_c_leaves", RATE),
    ("cli::doctor::", OldestKernel),
    ("cli::exports::", AnyMachine),
    ("cli::exports::mozillas", NO_TOOL),
    ("cli::fixtures::", NO_KERNEL),
    ("cli::inheritance::", AnyMachine),
    ("cli::inheritance::a_program_under_sudo", NO_TOOL),
    ("cli::package::", NO_TOOL),
    ("cli::page::", NO_TOOL),
    ("cli::parsers::", NO_KERNEL),
    ("cli::report::", RATE),
    ("cli::terminal::", AnyMachine),
    ("cli::unharmed::", AnyMachine),
    ("cli::unharmed::awkward_programs", SLOW_HANDLER),
    ("crash::gdb::", AnyMachine),
    ("crash::messages::", AnyMachine),
    ("crash::messages::each_kind_of_abort", EachKernel),
    ("crash::reports::a_crash_right_after_exec", AllMachines),
    ("crash::reports::a_fault_counts_also", SeveralCpus),
    ("crash::reports::five_hundred_crashes", SLOW),
    ("crash::reports::ten_programs_that_crash_at_once", SeveralCpus),
    ("crash::reports::the_true_fault_shows_through_tracys", SLOW_HANDLER),
    ("crash::stacks::running_waking_and_blocked_threads", AllMachines),
    ("crash::variables::", AnyMachine),
    ("crash::viewer::", SLOW_HANDLER),
    ("guest::plan::", NO_KERNEL),
    ("host::merge::", AnyMachine),
    ("host::metrics::", AnyMachine),
    ("host::otlp::", RATE),
    ("host::sessions::", EachKernel),
    ("host::sessions::a_rule_covers", RATE),
    ("host::sessions::hundreds", SLOW),
    ("ingest::connect::", OldestKernel),
    ("ingest::connect::a_client_on_a_port_of_its_own", AllMachines),
    ("ingest::connect::a_crashing_client", SLOW_HANDLER),
    ("ingest::connect::a_short_program_with_delayed", RATE),
    ("ingest::connect::the_first_viewer_gets", RATE),
    ("ingest::events::", AnyMachine),
    ("ingest::events::a_flood_loses_nothing", RATE),
    ("ingest::events::clients_that_are_pid_1", OldestKernel),
    ("ingest::events::switches_lie_inside_their_zones", RATE),
    ("ingest::exit_helper::", OldestKernel),
    ("ingest::real_programs::", AnyMachine),
    ("ingest::versions::", AnyMachine),
    ("memory::growth::the_growth_of_redis", NO_TOOL),
    ("memory::growth::the_viewer_gets_plots", RATE),
    ("memory::heap::", OldestKernel),
    ("memory::heap::each_form_of_new", NO_TOOL),
    ("memory::heap::leaks_of_every_kind", NO_TOOL),
    ("memory::heap::rust_musl_and_python", NO_TOOL),
    ("repository::", NO_KERNEL),
    ("scripts::", RATE),
    ("scripts::lua::debians_interpreters", EachKernel),
    ("scripts::python::a_run_of_milliseconds", EachKernel),
    ("scripts::python::a_wait_for_the_gil", SeveralCpus),
    ("scripts::python::an_ordinary_user", OldestKernel),
    ("scripts::python::stacks_waits_and_crashes", SeveralCpus),
    ("service::access::", OldestKernel),
    ("service::access::a_process_that_becomes_privileged", EachKernel),
    ("service::access::other_users_tasks_have_no_names", EachKernel),
    ("service::bad_peers::", AnyMachine),
    ("service::clients::", AnyMachine),
    ("service::clients::a_kept_program_ends", OldestKernel),
    ("service::clients::attaching_twice_gives_zones", OldestKernel),
    ("service::confinement::", EachKernel),
    ("service::control::", OldestKernel),
    ("service::limits::", AnyMachine),
    ("service::limits::a_caller_that_stalls", OldestKernel),
    ("service::limits::each_user_has", OldestKernel),
    ("service::port::", AnyMachine),
    ("service::rules::", OldestKernel),
    ("service::rules::a_crash_is_kept", AllMachines),
    ("service::rules::a_look_alike_in_another_btrfs", LeftOut("a guest has no driver for btrfs")),
    ("service::rules::a_rule_profiles_each_start", RATE),
    ("service::rules::a_slow_", RATE),
    ("service::sessions::", OldestKernel),
    ("service::storage::", AnyMachine),
    ("service::workers::", AnyMachine),
    ("uprobes::calls::a_forked_child", LeftOut("before Linux 6.6 a child's first calls are missed")),
    ("uprobes::calls::goroutines", NO_TOOL),
    ("uprobes::calls::methods_give", RATE),
    ("uprobes::calls::rusts_panics", RATE),
    ("uprobes::frames::", SLOW),
    ("uprobes::names::", AnyMachine),
    ("uprobes::names::a_function_that_does_not_decode", NO_TOOL),
    ("uprobes::names::a_library_is_probed", EachKernel),
    ("uprobes::safety::a_hot_function", OneCpu),
    ("uprobes::servers::", RATE),
    ("uprobes::service::an_ordinary_user", LeftOut("a guest's libraries are on a FUSE mount")),
    ("viewer::peers::", OldestKernel),
    ("viewer::symbol_view::", AnyMachine),
    ("viewer::symbol_view::each_wait_stack_lies", EachKernel),
    ("viewer::timeline::", AnyMachine),
    ("viewer::timeline::viewers_that_come_late", EachKernel),
];

const BETWEEN: &str = "each client takes minutes there, so only the oldest and the newest run";

/// The arm64 guest runs every test that the plan puts on any machine, but for those that start so.
#[rustfmt::skip]
pub const NOT_ON_ARM64: &[(&str, &str)] = &[
    ("ingest::real_programs::", "the guest has neither IREE's compiler nor Vulkan"),
    ("ingest::versions::client_66", BETWEEN),
    ("ingest::versions::client_69", BETWEEN),
    ("ingest::versions::client_7", BETWEEN),
    ("ingest::versions::client_82", BETWEEN),
    ("ingest::versions::client_83_", BETWEEN),
    ("viewer::timeline::rust_program", "its Cargo package is not cross-built"),
    ("uprobes::service::a_forged_debug_file", "no arm64 instruction can be entered in its middle"),
];

pub fn reason_to_leave_out(test: &str, is_arm64: bool) -> Option<&'static str> {
    let mut reasons = NOT_ON_ARM64.iter().filter(|_| is_arm64);
    match share(test) {
        LeftOut(why) => Some(why),
        _ => reasons.find(|it| test.starts_with(it.0)).map(|it| it.1),
    }
}

/// Looks a test up in the plan by its full name.
pub fn share(test: &str) -> Share {
    let entries = PLAN.iter().filter(|(start, _)| test.starts_with(start));
    entries.max_by_key(|(start, _)| start.len()).unwrap().1
}

/// Whether the plan runs this test on this machine.
pub fn belongs_on(test: &str, kernel: Kernel, cpus: u32) -> bool {
    let (is_oldest, has_several) = (matches!(kernel, Kernel::Oldest), cpus > 1);
    // The name decides, so that a test keeps its machines when others are added.
    let lot = test.bytes().fold(0, |sum, byte| sum ^ byte);
    let is_odd = lot % 2 == 1;
    let is_its_turn = has_several == (is_odd == is_oldest);
    match share(test) {
        AllMachines => true,
        EachKernel => is_its_turn,
        OneCpu => !has_several,
        SeveralCpus => has_several,
        OldestKernel => is_oldest && is_its_turn,
        AnyMachine => is_its_turn && is_oldest == (lot & 6 == 0),
        LeftOut(_) => false,
    }
}

/// Lists the tests of a program that `make test` runs.
pub fn quick_tests(program: &Path) -> Vec<String> {
    let list = |options: &[&str]| -> Vec<String> {
        let listing = Process::spawn(Command::new(program).arg("--list").args(options)).success();
        let lines = listing.stdout.lines();
        lines
            .filter_map(|line| Some(line.strip_suffix(": test")?.to_owned()))
            .collect()
    };
    let (mut all, long) = (list(&[]), list(&["--ignored"]));
    all.retain(|test| !long.contains(test));
    all
}
