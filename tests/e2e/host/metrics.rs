//! The service's own figures, for Prometheus.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use tracyd_test_support::readers::install_program;
use tracyd_test_support::{Sandbox, Service, wait_for};

use crate::helpers::otlp::{EXPORT, METRICS, metric, metrics};
use crate::helpers::profile::BINARY;

const ADDRESS: &str = "127.0.0.1:9464";

#[test]
fn the_port_is_open_only_while_it_is_configured() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    assert!(TcpStream::connect(ADDRESS).is_err());
    let reload = |config: &str, is_open: bool| {
        fs::write(sandbox.path("tracyd.toml"), config).unwrap();
        service.signal("HUP");
        wait_for("the port", || {
            (TcpStream::connect(ADDRESS).is_ok() == is_open).then_some(())
        });
    };
    reload(METRICS, true);
    let _silent = TcpStream::connect(ADDRESS).unwrap();
    for (request, status) in [
        ("GET / HTTP/1.1\r\n\r\n", "404"),
        ("PUT /metrics HTTP/1.1\r\n\r\n", "405"),
        ("\0\r\n", "400"),
    ] {
        let (mut peer, mut answer) = (TcpStream::connect(ADDRESS).unwrap(), String::new());
        peer.write_all(request.as_bytes()).unwrap();
        peer.read_to_string(&mut answer).unwrap();
        assert!(
            answer.starts_with(&format!("HTTP/1.1 {status}")),
            "{answer}"
        );
    }
    let users = "sessions{started_by=\"user\"}";
    assert_eq!(metric(&sandbox, users), 0);
    let _session = service.record(0, "run", "busy", &["sh", "-c", "while :; do :; done"]);
    assert_eq!(metric(&sandbox, users), 1);
    wait_for("samples", || {
        (metric(&sandbox, "samples_total") > 0).then_some(())
    });
    assert!(metric(&sandbox, "resident_bytes{part=\"workers\"}") > 1 << 20);
    reload("", false);
}

#[test]
#[ignore = "long: installs Prometheus's tool"]
fn promtool_finds_no_fault() {
    install_program("promtool", "prometheus");
    let sandbox = Sandbox::enter();
    let _service = Service::start(BINARY, &sandbox, &format!("{EXPORT}{METRICS}"));
    let text = metrics(&sandbox);
    assert!(text.contains("tracyd_otlp_queued_bytes 0"), "{text}");
    fs::write(sandbox.path("metrics"), text).unwrap();
    sandbox
        .spawn("sh", &["-c", "promtool check metrics <metrics"])
        .success();
}
