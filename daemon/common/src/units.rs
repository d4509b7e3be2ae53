//! Parses durations, sizes and addresses as people type them.

use std::net::SocketAddr;
use std::time::Duration;

/// Parses a time such as `10`, `10s`, `500ms`, `2m` or `1.5h`. A bare number is in seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let scale = |unit: &str| match unit {
        "ns" => Some(1e-9),
        "us" | "µs" => Some(1e-6),
        "ms" => Some(1e-3),
        "" | "s" | "sec" => Some(1.0),
        "m" | "min" => Some(60.0),
        "h" => Some(3600.0),
        "d" => Some(86400.0),
        _ => None,
    };
    let duration =
        scaled(text, scale).and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or_else(|| "expected a time above zero, such as 10, 10s, 500ms or 2m".to_owned())
}

/// Parses a size such as `4096`, `256MiB`, `4G` or `1.5GB`. A letter alone is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let scale = |unit: &str| {
        if matches!(unit, "" | "b") {
            return Some(1.0);
        }
        let (prefix, suffix) = unit.split_at_checked(1)?;
        let power = "kmgt".find(prefix)? as i32 + 1;
        match suffix {
            "" | "i" | "ib" => Some(1024f64.powi(power)),
            "b" => Some(1000f64.powi(power)),
            _ => None,
        }
    };
    let bytes = scaled(text, scale).map(|bytes| bytes as u64);
    bytes.ok_or_else(|| "expected a size above zero, such as 256MiB or 4GiB".to_owned())
}

pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let numeric = text.to_lowercase().replace("localhost:", "127.0.0.1:");
    numeric
        .parse()
        .map_err(|_| "expected an IP address and a port, such as 127.0.0.1:8086".to_owned())
}

fn scaled(text: &str, scale: impl Fn(&str) -> Option<f64>) -> Option<f64> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    Some(number.trim().parse::<f64>().ok()? * scale(unit)?).filter(|value| *value > 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations() {
        for (text, milliseconds) in [
            ("10", 10_000),
            ("10S", 10_000),
            (" 2 m", 120_000),
            ("0.5", 500),
            ("50ms", 50),
        ] {
            assert_eq!(
                parse_duration(text),
                Ok(Duration::from_millis(milliseconds)),
                "{text}"
            );
        }
        for text in [
            "",
            "0",
            "-1",
            "s",
            "10 parsecs",
            "inf",
            "1,5",
            "99999999999999999999999h",
        ] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes() {
        for (text, bytes) in [
            ("4096", 4096),
            ("256MiB", 256 << 20),
            ("4g", 4 << 30),
            ("1.5 kB", 1500),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "0", "-4M", "MiB", "4 bits", "4é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
