//! A file system that a test can make hang.

use tracyd_test_support::{Process, Service};

/// Mounts a FUSE file system, which hangs while its server is stopped.
pub fn serve_mount(service: &Service, directory: &str) -> (Process, String) {
    service.shell(&format!("mkdir -p backing {directory}"));
    let server = service.spawn(0, "bindfs", &["-f", "backing", directory]);
    service.shell(&format!(
        "until mountpoint -q {directory}; do sleep 0.1; done"
    ));
    server
}
