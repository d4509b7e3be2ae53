//! Where to look for debug files: `--debug-dir`, and the variables that elfutils' client reads.

use std::env;
use std::path::{self, PathBuf};

use anyhow::{Context, Result, ensure};
use tracyd_common::options::{DebugOptions, Servers};
use tracyd_sys::user::{self, Owner};
use ureq::http::{HeaderName, HeaderValue};

/// A debuginfod server has this long to connect and to answer, as with elfutils. Past it, the
/// download fails with a notice.
const DEFAULT_TIMEOUT_S: u64 = 90;

/// Collects the places in which this command looks for debug files.
pub fn of_command(directories: &[PathBuf], owner: &Owner) -> Result<DebugOptions> {
    let absolute = |directory: &PathBuf| {
        let name = directory.display();
        ensure!(directory.is_dir(), "--debug-dir {name} is not a directory");
        Ok(path::absolute(directory)?)
    };
    Ok(DebugOptions {
        directories: directories.iter().map(absolute).collect::<Result<_>>()?,
        debuginfod: servers(owner)?,
    })
}

/// Returns `None` if the user has named no server.
fn servers(owner: &Owner) -> Result<Option<Servers>> {
    let urls = env::var("DEBUGINFOD_URLS").unwrap_or_default();
    let urls = Vec::from_iter(urls.split_whitespace().map(String::from));
    if urls.is_empty() {
        return Ok(None);
    }
    Ok(Some(Servers {
        urls,
        cache: cache(owner)?,
        timeout_s: limit("DEBUGINFOD_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT_S),
        max_time_s: limit("DEBUGINFOD_MAXTIME")?.unwrap_or(0),
        max_bytes: limit("DEBUGINFOD_MAXSIZE")?.unwrap_or(0),
        headers: headers(owner)?,
    }))
}

fn path_in(variable: &str) -> Option<PathBuf> {
    (env::var_os(variable).filter(|it| !it.is_empty())).map(PathBuf::from)
}

fn cache(owner: &Owner) -> Result<PathBuf> {
    if let Some(path) = path_in("DEBUGINFOD_CACHE_PATH") {
        return Ok(path::absolute(path)?);
    }
    let home = match owner {
        Owner::Current => env::home_dir(),
        _ => user::user(owner.uid()).map(|user| user.dir),
    };
    let older = home.as_ref().map(|it| it.join(".debuginfod_client_cache"));
    let caches = path_in("XDG_CACHE_HOME").filter(|path| path.is_absolute());
    let caches = caches.or(home.map(|home| home.join(".cache")));
    (older.filter(|it| it.is_dir()))
        .or(caches.map(|it| it.join("debuginfod_client")))
        .context("debuginfod needs a cache; set DEBUGINFOD_CACHE_PATH, or unset DEBUGINFOD_URLS")
}

/// Reads a limit from a variable. A negative number means no limit, as 0 does.
fn limit(variable: &str) -> Result<Option<u64>> {
    let text = env::var(variable).unwrap_or_default();
    let number = (!text.trim().is_empty()).then(|| text.trim().parse::<i64>());
    let number = (number.transpose()).with_context(|| format!("{variable} is no whole number"))?;
    Ok(number.map(|it| it.max(0).cast_unsigned()))
}

fn headers(owner: &Owner) -> Result<Vec<(String, String)>> {
    let Some(path) = path_in("DEBUGINFOD_HEADERS_FILE") else {
        return Ok(Vec::new());
    };
    let text = owner.with_own_rights(|| std::fs::read_to_string(&path));
    // elfutils goes on without the file, so a shell's profile may name one that is not there.
    if text
        .as_ref()
        .is_err_and(|it| it.kind() == std::io::ErrorKind::NotFound)
    {
        return Ok(Vec::new());
    }
    (text.map_err(anyhow::Error::from))
        .and_then(|text| parse_headers(&text))
        .with_context(|| format!("cannot use DEBUGINFOD_HEADERS_FILE, {}", path.display()))
}

/// Parses `Name: value` lines. An error quotes no line, since headers hold secrets.
fn parse_headers(text: &str) -> Result<Vec<(String, String)>> {
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
    let headers = lines.filter(|(_, line)| !line.trim().is_empty());
    let parse = |(number, line): (u32, &str)| {
        let header = line.split_once(':').map(|it| (it.0.trim(), it.1.trim()));
        let is_valid = |&(name, value): &(&str, &str)| {
            HeaderName::try_from(name).is_ok() && HeaderValue::try_from(value).is_ok()
        };
        let (name, value) = (header.filter(is_valid))
            .with_context(|| format!("line {number} is not `Name: value`"))?;
        Ok((name.into(), value.into()))
    };
    headers.map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_are_read_as_any_editor_saves_them() {
        let headers = parse_headers("\u{feff}X-Token: a:b\r\n  \r\nx-team:games").unwrap();
        let expected = [("X-Token", "a:b"), ("x-team", "games")];
        assert_eq!(headers, expected.map(|it| (it.0.into(), it.1.into())));
        let error = parse_headers("A: b\nsecret").unwrap_err().to_string();
        assert_eq!(error, "line 2 is not `Name: value`");
    }
}
