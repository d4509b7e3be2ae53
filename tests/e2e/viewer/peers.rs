//! Whom the viewer port serves. This depends on the kernel's sock_diag, so guests run it too.

use std::net::SocketAddr;

use tracyd_protocol::HandshakeStatus;
use tracyd_test_simulation::port::{OTHER_USER, OWNER, connect_as, greet, open};
use tracyd_test_simulation::scene::*;
use tracyd_test_support::Sandbox;

#[test]
fn local_peers_are_served_by_their_user() {
    let (_sandbox, scene) = (Sandbox::enter(), Scene::new());
    for (listener, reached_at) in [
        ("127.0.0.1:0", "127.0.0.1"),
        ("[::1]:0", "::1"),
        ("[::]:0", "127.0.0.1"),
        ("0.0.0.0:0", "::ffff:127.0.0.1"),
    ] {
        let port = open(&scene, listener);
        let address = SocketAddr::new(reached_at.parse().unwrap(), port.address.port());
        assert_eq!(
            greet(&connect_as(OWNER, address), 83),
            Some(HandshakeStatus::Welcome)
        );
        for _ in 0..3 {
            assert_eq!(
                greet(&connect_as(OTHER_USER, address), 83),
                Some(HandshakeStatus::NotAvailable)
            );
        }
        assert_eq!(
            port.notices.count("user 1001 may not see this session"),
            1,
            "{listener}"
        );
    }
}
