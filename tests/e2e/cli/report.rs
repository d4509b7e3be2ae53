//! `report` on real programs.

use serde_json::Value;
use tracyd_test_support::{Sandbox, StockClient, Tracyd};

use crate::helpers::profile::{optimized, text, tracyd};

fn succeed(tracyd: &Tracyd, args: &[&str]) -> String {
    let output = tracyd.output(args);
    assert!(output.status.success(), "{}", output.stderr);
    output.stdout
}

#[test]
fn one_slow_frame_in_300_names_its_wait_its_stack_and_the_loader() {
    let program = optimized("held_lock.cpp")
        .client(StockClient::latest())
        .build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let recording = tracyd.run(&[], program, &[]).finish();
    let report =
        |options: &[&str]| succeed(&tracyd, &[&["report", text(&recording)], options].concat());

    let json: Value = serde_json::from_str(&report(&["--slowest-frames", "1", "--json"])).unwrap();
    assert_eq!(json["frames"][0]["count"], 300);
    let frame = &json["slowest_frames"]["slowest"][0];
    assert_eq!(
        (&frame["number"], &frame["tid"]),
        (&200.into(), &json["session"]["pid"])
    );
    let wait = &frame["waits"][0];
    assert_eq!(wait["waker"], "loader", "{frame:#}");
    assert!(wait["total_ns"].as_u64().unwrap() > 300_000_000);
    assert!(
        wait["frames"].to_string().contains("draw_scene"),
        "{wait:#}"
    );

    let hostile = "load \"<b>;\\n\\u{1b}[2J\u{fffd}";
    for options in [
        &["--slowest-frames", "1"][..],
        &["--zone", "draw"],
        &["--off-cpu"],
    ] {
        let page = report(options);
        println!("{page}");
        let (_, after_waker) = page.split_once("woken by loader").expect(&page);
        assert!(
            after_waker
                .lines()
                .take(6)
                .any(|it| it.contains("draw_scene")),
            "{page}"
        );
        assert!(page.contains(hostile) && !page.contains('\x1b'), "{page}");
        assert!(
            options == ["--off-cpu"] || page.contains("unpack_textures"),
            "{page}"
        );
    }

    let unknown = tracyd.output(&["report", text(&recording), "--zone", "Draw"]);
    assert_eq!(unknown.status.code(), Some(1));
    assert!(
        unknown
            .stderr
            .contains(&format!("there are: draw, {hostile}")),
        "{}",
        unknown.stderr
    );
}
