//! Under `run`, a program inherits the same signals, limits and environment as it does alone.

use tracyd_test_support::Sandbox;

use crate::helpers::alone::alone_and_profiled;
use crate::helpers::profile::{BINARY, text};
use crate::helpers::users::NOBODY;

/// Prints all that a process inherits. A shell would change some of it.
const SHOW: &str = r#"perl -e 'open my $status, "<", "/proc/self/status";
    print grep /^(Umask|Uid|Gid|SigBlk|SigIgn)/, <$status>;
    open my $limits, "<", "/proc/self/limits"; print <$limits>;
    print "$_=$ENV{$_}\n" for grep !/^(TRACY|_$)/, keys %ENV'"#;

#[test]
fn signals_limits_and_descriptors_are_inherited() {
    let sandbox = Sandbox::enter();
    let run = format!("{BINARY} run --no-output --");
    let script = |run: &str| {
        let signals = "env --ignore-signal=PIPE,INT,CHLD --block-signal=USR1,TERM";
        format!("ulimit -Sn 300; umask 27; {signals} {run} {SHOW}
            {run} sh -c 'cd /proc/self/fd; [ -e 0 ] || echo closed; [ -e 7 ] && echo open' <&- 7</dev/null")
    };
    let [alone, profiled] = alone_and_profiled(&sandbox, script, &run);
    assert_eq!(alone, profiled);
    assert!(alone.contains("closed") && alone.contains("open") && alone.contains("Umask:\t0027"));
}

#[test]
fn a_program_under_sudo_has_its_users_surroundings() {
    let sandbox = Sandbox::enter();
    let binary = sandbox.copy(BINARY.as_ref());
    let desktop = "WAYLAND_DISPLAY=wayland-1 XDG_RUNTIME_DIR=/run/user/7 LD_LIBRARY_PATH=/opt/game \
        DBUS_SESSION_BUS_ADDRESS=unix:path=/bus PATH=/opt/bin:/usr/bin:/bin HOME=/srv LEVEL=1";
    for sudo in ["sudo LEVEL=2", "sudo timeout 100 env LEVEL=2"] {
        let script = |run: &str| {
            let run = if run.is_empty() { "env LEVEL=2" } else { run };
            std::fs::write(
                sandbox.path("typed"),
                // sudo lowers the hard limit on cores, and root in a container cannot raise it again.
                format!("ulimit -c 0; ulimit -Sn 300; umask 2; {run} {SHOW}; true"),
            )
            .unwrap();
            format!("unshare --mount sh -ec 'mount -t tmpfs -o mode=755 none /etc/sudoers.d
                echo \"#{NOBODY} ALL=(ALL) NOPASSWD:SETENV: ALL\" >/etc/sudoers.d/test
                echo ADDED=1 >/etc/sudoers.d/a.env; echo Defaults env_file=/etc/sudoers.d/a.env >>/etc/sudoers.d/test
                setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups env -i {desktop} sh -e typed'")
        };
        let run = format!("{sudo} {} run --no-output --", text(&binary));
        let [alone, profiled] = alone_and_profiled(&sandbox, script, &run);
        assert!(alone.contains("WAYLAND_DISPLAY=wayland-1") && alone.contains("LEVEL=2"));
        assert_eq!(
            Vec::from_iter(alone.symmetric_difference(&profiled)),
            [""; 0]
        );
    }
}
