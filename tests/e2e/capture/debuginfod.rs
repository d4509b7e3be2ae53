//! tracyd as a client of debuginfod, beside elfutils' own.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use tracyd_test_support::{Process, Sandbox};

use crate::helpers::profile::tracyd;
use crate::helpers::stripped::{run_named, strip};

const ID: &str = "7e57ab1e";

/// A sandbox with a recording of a stripped program, whose debug file is in `debug/`.
fn unnamed() -> Sandbox {
    let sandbox = Sandbox::enter();
    strip(&sandbox);
    run_named(&sandbox, &[], &[]);
    sandbox
}

/// Whether `symbolize` names the program, and what it says.
fn symbolize(sandbox: &Sandbox, variables: &[(&str, &str)]) -> (bool, String) {
    let tracyd = tracyd(sandbox);
    let mut command = tracyd.command(&["symbolize", "recording", "-o", "later"]);
    command.envs([
        ("DEBUGINFOD_CACHE_PATH", "shared"),
        ("NO_PROXY", "127.0.0.1"),
    ]);
    command.env("XDG_CACHE_HOME", sandbox.path("cache"));
    let said = Process::spawn(command.envs(variables.iter().copied()))
        .success()
        .stderr;
    let stacks = tracyd.folded(&sandbox.path("later"));
    (stacks.iter().any(|it| it.has("hidden")), said)
}

/// Answers the requests for the program's file with these statuses in turn, and all others with
/// 404. Returns its address and the former requests, in lower case.
fn server(sandbox: &Sandbox, statuses: &'static [u16]) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let requests = Arc::new(Mutex::new(Vec::new()));
    let (seen, file) = (
        requests.clone(),
        fs::read(sandbox.path("debug/named.debug")).unwrap(),
    );
    std::thread::spawn(move || {
        let mut statuses = statuses.iter().copied();
        for mut socket in listener.incoming().flatten() {
            let lines = BufReader::new(&socket).lines().map_while(Result::ok);
            let request = Vec::from_iter(lines.take_while(|it| !it.is_empty())).join("\n");
            let mut status = 404;
            if request.contains(ID) {
                seen.lock().unwrap().push(request.to_lowercase());
                status = statuses.next().unwrap_or(404);
            }
            let body = if status == 200 { &file[..] } else { &[] };
            let head = format!(
                "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                body.len()
            );
            let _ = socket.write_all(&[head.as_bytes(), body].concat());
        }
    });
    (url, requests)
}

fn elfutils_finds(sandbox: &Sandbox, url: &str) -> bool {
    let mut find = sandbox.command("debuginfod-find");
    find.envs([("DEBUGINFOD_URLS", url), ("NO_PROXY", "127.0.0.1")]);
    find.env("DEBUGINFOD_CACHE_PATH", sandbox.path("shared"));
    Process::spawn(find.args(["debuginfo", ID]))
        .wait()
        .status
        .success()
}

#[test]
fn a_failing_server_is_asked_again_with_the_users_headers() {
    let sandbox = unnamed();
    let (url, requests) = server(&sandbox, &[503, 200]);
    fs::write(sandbox.path("headers"), "X-Token: secret\r\n").unwrap();
    let variables = [
        ("DEBUGINFOD_URLS", &*url),
        ("DEBUGINFOD_HEADERS_FILE", "headers"),
        ("DEBUGINFOD_TIMEOUT", "-1"),
    ];
    assert!(symbolize(&sandbox, &variables).0);
    assert!(requests.lock().unwrap()[1].contains("x-token: secret"));
    // The server has no more to give, so this is the shared cache.
    assert!(elfutils_finds(&sandbox, &url));
}

#[test]
fn what_elfutils_has_fetched_is_not_fetched_again() {
    let sandbox = unnamed();
    let (url, requests) = server(&sandbox, &[200]);
    assert!(elfutils_finds(&sandbox, &url));
    assert!(symbolize(&sandbox, &[("DEBUGINFOD_URLS", &url)]).0);
    assert_eq!(requests.lock().unwrap().len(), 1);
}

#[test]
fn a_miss_is_remembered_for_as_long_as_the_cache_says() {
    let sandbox = unnamed();
    let (url, requests) = server(&sandbox, &[404, 200]);
    let is_named = || symbolize(&sandbox, &[("DEBUGINFOD_URLS", &url)]).0;
    assert!(!is_named() && !is_named() && !elfutils_finds(&sandbox, &url));
    assert_eq!(requests.lock().unwrap().len(), 1);
    fs::write(sandbox.path("shared/cache_miss_s"), "0\n").unwrap();
    assert!(is_named());
}

#[test]
fn a_miss_is_remembered_while_another_server_fails() {
    let sandbox = unnamed();
    let (public, asked) = server(&sandbox, &[]);
    let urls = format!("{public} {}", server(&sandbox, &[403, 200]).0);
    let is_named = || symbolize(&sandbox, &[("DEBUGINFOD_URLS", &urls)]).0;
    assert!(!is_named() && is_named());
    assert_eq!(asked.lock().unwrap().len(), 1);
}

#[test]
fn a_directory_serves_within_the_size_limit_and_policies_are_no_servers() {
    let sandbox = unnamed();
    let directory = sandbox.path(&format!("a mirror/buildid/{ID}"));
    fs::create_dir_all(&directory).unwrap();
    fs::copy(
        sandbox.path("debug/named.debug"),
        directory.join("debuginfo"),
    )
    .unwrap();
    let urls = format!(
        "ima:enforcing file://{}/a%20mirror/ ima:ignore",
        sandbox.dir().display()
    );
    let (is_named, said) = symbolize(
        &sandbox,
        &[("DEBUGINFOD_URLS", &urls), ("DEBUGINFOD_MAXSIZE", "100")],
    );
    assert!(
        !is_named && said.contains("over the limit of 100"),
        "{said}"
    );
    let (is_named, said) = symbolize(&sandbox, &[("DEBUGINFOD_URLS", &urls)]);
    assert!(is_named && !said.contains("ima:"), "{said}");
    // Nobody has checked its signature.
    assert!(!elfutils_finds(&sandbox, "file:///nowhere"));
}
