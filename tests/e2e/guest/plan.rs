//! The plan of the guest suite agrees with the tests that exist.

use std::env;

use tracyd_test_support::Kernel;

use crate::helpers::guest_plan::{
    NOT_ON_ARM64, PLAN, belongs_on, quick_tests, reason_to_leave_out,
};

#[test]
fn each_entry_names_a_test() {
    let tests = quick_tests(&env::current_exe().unwrap());
    let of_arm64 = NOT_ON_ARM64.iter().map(|it| it.0);
    for start in PLAN.iter().map(|it| it.0).chain(of_arm64) {
        assert!(tests.iter().any(|test| test.starts_with(start)), "{start}");
    }
}

#[test]
fn each_test_has_a_machine_or_a_reason_to_be_left_out() {
    for test in quick_tests(&env::current_exe().unwrap()) {
        let has_machine = [Kernel::Oldest, Kernel::Newest]
            .into_iter()
            .any(|kernel| belongs_on(&test, kernel, 1) || belongs_on(&test, kernel, 8));
        let has_reason = reason_to_leave_out(&test, false).is_some_and(|why| !why.is_empty());
        assert_ne!(has_machine, has_reason, "{test}");
    }
}
