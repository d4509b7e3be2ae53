//! Profiles a program, and checks every stack that passes through one of its functions.

use tracyd_test_support::{FoldedStack, Sandbox, few_samples};

use super::profile::{Profile, tracyd};

/// Profiles a program at 499 Hz until it ends.
pub fn run(sandbox: &Sandbox, program: &str, args: &[&str]) -> Profile {
    let tracyd = tracyd(sandbox);
    Profile::read(&tracyd, tracyd.run(&["-F", "499"], program, args).finish())
}

/// Asserts that `function` has samples, and that each of them is as expected.
#[track_caller]
pub fn assert_all_in(
    profile: &Profile,
    function: &str,
    is_expected: impl Fn(&FoldedStack) -> bool,
) {
    let others = profile.count(|stack| stack.has(function) && !is_expected(stack));
    assert!(
        profile.count(|stack| stack.has(function)) > few_samples(10) && others == 0,
        "{:?}",
        profile.stacks
    );
}
