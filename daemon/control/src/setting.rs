//! Reads the values of the configuration file, some of which the service passes on to workers.

use std::fmt::Display;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::Value;
use tracyd_common::units::parse_duration;

/// Reads a string or a number with `parse`.
pub fn scalar<'de, D: Deserializer<'de>, T, E: Display>(
    input: D,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T, D::Error> {
    let text = match Value::deserialize(input)? {
        Value::String(text) => text,
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        other => {
            return Err(D::Error::custom(format!(
                "expected text in quotes or a number, not a {}",
                other.type_str()
            )));
        }
    };
    parse(text.trim()).map_err(D::Error::custom)
}

pub fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    scalar(input, parse_duration)
}
