//! Which tests run in which guests.

use tracyd_test_support::Kernel;

use self::Share::*;
use crate::guest_suite::quick_tests;

#[derive(Clone, Copy)]
pub enum Share {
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
    LeftOut(&'static str),
}

const NO_KERNEL: Share = LeftOut("it loads no probe");
const RATE: Share = LeftOut("it asserts a rate or a duration");
const SLOW_HANDLER: Share = LeftOut("Tracy's crash handler takes over 2 s, which counts as hung");
const SLOW: Share = LeftOut("it takes minutes under emulation");
const NO_TOOL: Share = LeftOut("it needs the package database or a compiler");

/// The longest entry that starts a test's name decides.
const PLAN: &[(&str, Share)] = &[
    ("", EachKernel),
    ("answers::", RATE),
    ("bad_peers::", AnyMachine),
    ("churn::", OldestKernel),
    ("churn::attach_covers_a_growing_crowd", RATE),
    ("client_connect::", OldestKernel),
    ("client_connect::a_client_on_a_port_of_its_own", AllMachines),
    ("client_connect::a_crashing_client", SLOW_HANDLER),
    ("client_connect::a_short_program_with_delayed", RATE),
    ("client_events::", AnyMachine),
    ("client_events::a_flood_loses_nothing", RATE),
    ("client_events::clients_that_are_pid_1", OldestKernel),
    ("client_events::switches_lie_inside_their_zones", RATE),
    ("client_ingest::", NO_KERNEL),
    ("client_property::", NO_KERNEL),
    ("commands::", OldestKernel),
    ("commands::ctrl_c_leaves", RATE),
    ("control::", OldestKernel),
    ("crash::a_crash_right_after_exec", AllMachines),
    ("crash::a_fault_counts_also", SeveralCpus),
    ("crash::five_hundred_crashes", SLOW),
    ("crash::ten_programs_that_crash_at_once", SeveralCpus),
    ("crash::the_true_fault_shows_through_tracys", SLOW_HANDLER),
    ("crash_gdb::", AnyMachine),
    ("crash_stream::", NO_KERNEL),
    ("crash_viewer::", SLOW_HANDLER),
    ("debuginfod::", NO_TOOL),
    ("doctor::", OldestKernel),
    ("exports::", AnyMachine),
    ("fallback::a_service_on_a_kernel", OldestKernel),
    ("fallback::stacks_are_whole_in_epilogues", RATE),
    ("fallback::threads_that_start_during", RATE),
    ("fallback::what_a_stopped_tracyd_misses", RATE),
    ("fixtures::", NO_KERNEL),
    ("guest_plan::", NO_KERNEL),
    ("interruptions::", OldestKernel),
    ("jit::", RATE),
    ("known_profiles::", RATE),
    ("limits::", AnyMachine),
    ("limits_client::", NO_KERNEL),
    ("limits_service::", AnyMachine),
    ("limits_viewer::", NO_KERNEL),
    ("names::", AnyMachine),
    ("names::a_containers_own_program", OldestKernel),
    ("names::a_jit_in_a_container", OldestKernel),
    ("names::a_program_that_was_replaced", OldestKernel),
    ("overload::", RATE),
    ("package::", NO_TOOL),
    ("parsers::", NO_KERNEL),
    ("pid_namespace::", OldestKernel),
    ("pid_namespace::attach_and_stacks_inside", EachKernel),
    ("real_programs::", AnyMachine),
    ("sampling::a_chain_through_libc", AllMachines),
    ("sampling::attach_finds_each_share", RATE),
    ("sampling::debians_", AnyMachine),
    ("sampling::name_and_mappings_change_at_exec", AllMachines),
    ("sampling::ten_kilohertz_loses_nothing", RATE),
    ("sampling::threads_and_children_that_start", OneCpu),
    ("service::", OldestKernel),
    ("service::a_process_that_becomes_privileged", EachKernel),
    ("service::other_users_tasks_have_no_names", EachKernel),
    ("service_clients::", AnyMachine),
    ("service_clients::a_kept_program_ends", OldestKernel),
    ("service_clients::attaching_twice_gives_zones", OldestKernel),
    ("service_port::", AnyMachine),
    ("service_rules::", OldestKernel),
    ("service_rules::a_crash_is_kept", AllMachines),
    ("service_rules::a_rule_profiles_each_start", RATE),
    ("service_rules::a_slow_", RATE),
    ("shards::", SeveralCpus),
    ("stacks::running_waking_and_blocked_threads", AllMachines),
    ("storage::", AnyMachine),
    ("surroundings::", OldestKernel),
    ("surroundings::a_signal_past", EachKernel),
    ("symbol_view::", AnyMachine),
    ("symbol_view::each_wait_stack_lies", EachKernel),
    ("terminal::", AnyMachine),
    ("timeline::", AnyMachine),
    ("timeline::viewers_that_come_late", EachKernel),
    ("unharmed::", AnyMachine),
    ("unharmed::a_program_under_sudo", NO_TOOL),
    ("unharmed::awkward_programs", SLOW_HANDLER),
    ("unwinding::", AnyMachine),
    ("unwinding::large_stacks_are_whole", OneCpu),
    ("unwinding::musls_signal_frames", OldestKernel),
    ("versions::", AnyMachine),
    ("viewer_limits::", NO_KERNEL),
    ("viewer_port::", NO_KERNEL),
    ("viewer_port::local_peers_are_served", OldestKernel),
    ("viewer_property::", NO_KERNEL),
    ("viewer_samples::", NO_KERNEL),
    ("viewer_samples::a_live_viewer", RATE),
    ("viewer_stream::", NO_KERNEL),
    ("waits::a_wait_has_its_stack_and_waker", AllMachines),
    ("workers::", AnyMachine),
];

pub fn share(test: &str) -> Share {
    let entries = PLAN.iter().filter(|(start, _)| test.starts_with(start));
    entries.max_by_key(|(start, _)| start.len()).unwrap().1
}

pub fn belongs_on(test: &str, kernel: Kernel, cpus: u32) -> bool {
    let (is_oldest, has_several) = (matches!(kernel, Kernel::Oldest), cpus > 1);
    // By its name, so that a test keeps its machines when others are added.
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

#[test]
fn each_entry_names_a_test() {
    let tests = quick_tests();
    for (start, _) in PLAN {
        assert!(tests.iter().any(|test| test.starts_with(start)), "{start}");
    }
}
