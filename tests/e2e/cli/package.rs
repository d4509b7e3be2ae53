//! What gets installed, as far as the host can tell.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tracyd_test_support::{Package, Process, Sandbox, Tracyd, checkout, install_from_git, make};

use crate::helpers::profile::{BINARY, Profile, optimized, passes_through, text, tracyd};

const CONFIG: &str = include_str!("../../../systemd/tracyd.toml");

#[test]
fn the_packaged_configuration_has_one_rule_and_valid_examples() {
    let sandbox = Sandbox::enter();
    let check = |config: &str| {
        fs::write(sandbox.path("config"), config).unwrap();
        let args = ["serve", "--check", "--config", "config"];
        Process::spawn(&mut tracyd(&sandbox).command(&args))
            .success()
            .stderr
    };
    assert!(check(CONFIG).contains("with 1 rule"));
    let lines = CONFIG.lines().filter(|line| !line.starts_with("# "));
    let examples: Vec<_> = lines.map(|line| line.trim_start_matches('#')).collect();
    assert!(check(&examples.join("\n")).contains("with 5 rules"));
}

#[test]
fn make_install_follows_the_prefix_and_uninstall_leaves_only_the_configuration() {
    let sandbox = Sandbox::enter();
    let root = sandbox.path("staged tree");
    fs::create_dir(&root).unwrap();
    fs::set_permissions(&root, Permissions::from_mode(0o777)).unwrap();
    let run = |goal: &str| {
        let variables = [&format!("DESTDIR={}", text(&root)), "PREFIX=/opt/tools"];
        Process::spawn(make(goal, BINARY).args(variables)).success();
    };
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap();
    run("install");
    let unit = read("opt/tools/lib/systemd/system/tracyd.service".as_ref());
    assert!(unit.contains("ExecStart=/opt/tools/bin/tracyd serve\n"));
    assert!(!unit.contains("/usr/"), "{unit}");
    let installed = sandbox.spawn(root.join("opt/tools/bin/tracyd"), &["--version"]);
    assert!(installed.success().stdout.starts_with("tracyd "));
    let manuals = [
        checkout().join("docs"),
        root.join("opt/tools/share/doc/tracyd/docs"),
    ];
    sandbox
        .spawn("diff", &["-r", text(&manuals[0]), text(&manuals[1])])
        .success();

    let config = root.join("etc/tracyd/tracyd.toml");
    assert_eq!(read(&config), CONFIG);
    fs::write(&config, "# edited").unwrap();
    run("install");
    run("uninstall");
    assert_eq!(read(&config), "# edited");
    let left = sandbox.spawn("find", &[text(&root), "!", "-type", "d"]);
    assert_eq!(left.success().stdout.trim_end(), text(&config));
}

#[test]
#[ignore = "long: packs the binary twice"]
fn the_rpm_has_the_files_of_the_deb() {
    let package = Package::build(BINARY, "0.1");
    let sandbox = Sandbox::enter();
    let script = r#"mkdir deb rpm; dpkg-deb --extract "$0" deb
        rpm() { command rpm --dbpath "$PWD/database" "$@"; }
        rpm --checksig --nosignature "$1" >&2
        rpm --install --root "$PWD/rpm" --nodeps --noscripts "$1"; rm -r rpm/tmp
        diff -r deb rpm >&2
        rpm --query --configfiles --package "$1"; rpm --query --requires --scripts --package "$1""#;
    let args = ["-ec", script, text(&package.file), text(&package.rpm)];
    let listing = sandbox.spawn("sh", &args).success().stdout;
    assert!(
        listing.starts_with("/etc/tracyd/tracyd.toml\n"),
        "{listing}"
    );
    for text in [
        "libc.so.6()(64bit)",
        "systemd-sysusers tracyd.conf",
        "systemctl restart tracyd.service",
    ] {
        assert!(listing.contains(text), "{listing}");
    }
}

#[test]
#[ignore = "long: needs lintian"]
fn lintian_finds_no_error() {
    let package = Package::build(BINARY, "0.1");
    let sandbox = Sandbox::enter();
    let args = ["--fail-on", "error", text(&package.file)];
    print!("{}", sandbox.spawn("lintian", &args).success().stdout);
}

#[test]
#[ignore = "long: builds everything anew"]
fn a_binary_installed_from_git_profiles_a_program() {
    let program = optimized("clock_loop.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = Tracyd::new(install_from_git(&sandbox.path("cargo")), &sandbox);
    let profile = Profile::read(&tracyd, tracyd.run(&[], program, &[]).finish());
    profile.assert_complete(20, 0.9);
    assert!(profile.count(|stack| passes_through(stack, &["_start", "main", "read_clock"])) >= 20);
}
