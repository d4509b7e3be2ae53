//! Spin checks the protocol of the probes' rings. Emulation on x86-64 cannot show a missing barrier.

use tracyd_test_support::{Sandbox, checkout};

use crate::helpers::profile::text;

fn check(sandbox: &Sandbox, define: &str) -> String {
    let model = checkout().join("tests/models/ring.pml");
    let script = r#"spin -D"$0" -a "$1"; gcc -w -DSAFETY -o pan pan.c; ./pan -w18"#;
    (sandbox
        .spawn("sh", &["-ec", script, define, text(&model)])
        .success())
    .stdout
}

#[test]
fn the_rings_need_each_of_their_barriers_and_no_other() {
    let sandbox = Sandbox::enter();
    let whole = check(&sandbox, "ALL_BARRIERS");
    assert!(
        whole.contains("errors: 0") && !whole.contains("too small"),
        "{whole}"
    );
    for barrier in [
        "HEAD_RELEASE",
        "HEAD_ACQUIRE",
        "TAIL_RELEASE",
        "TAIL_ACQUIRE",
    ] {
        let without = check(&sandbox, &format!("NO_{barrier}"));
        assert!(
            without.contains("assertion violated"),
            "{barrier}: {without}"
        );
    }
}
