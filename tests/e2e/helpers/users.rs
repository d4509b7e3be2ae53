//! The users that tests act as.

use tracyd_test_support::StrictViewer;
use tracyd_test_support::model::Model;

pub const NOBODY: u32 = 65534;

pub const FIRST_USER: u32 = 60_001;

pub const SECOND_USER: u32 = 60_002;

/// Connects as a user. A socket belongs to the file system user of the thread that makes it.
pub fn as_user<T>(uid: u32, work: impl FnOnce() -> T) -> T {
    let before = nix::unistd::setfsuid(uid.into());
    let result = work();
    nix::unistd::setfsuid(before);
    result
}

/// Connects a viewer as a user, and returns what it shows at the end of the stream.
pub fn view_as(uid: u32, address: &str) -> Model {
    as_user(uid, || {
        StrictViewer::new(83).connect(address.parse().unwrap())
    })
    .finish()
}
