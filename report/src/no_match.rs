//! The error for a filter that matches nothing.

use std::collections::BTreeSet;
use std::fmt;

/// The most names that an error suggests.
const MAX_SUGGESTIONS: usize = 12;

/// A filter asks for something that the recording does not have.
#[derive(Debug, PartialEq)]
pub struct NoMatch(pub(crate) String);

impl NoMatch {
    pub(crate) fn among(what: &str, wanted: &str, known: BTreeSet<String>) -> Self {
        let (count, lowercase) = (known.len(), wanted.to_lowercase());
        let mut known = Vec::from_iter(known);
        known.sort_by_cached_key(|name| !name.to_lowercase().contains(&lowercase));
        let listed = known[..count.min(MAX_SUGGESTIONS)].join(", ");
        Self(match count {
            0 if what == "zone" => format!(
                "no zone matches \"{wanted}\": the recording has none; time a function with --zone-at of `run` or `attach`, or mark zones with a Tracy client"
            ),
            0 => format!("no {what} matches \"{wanted}\": the recording has none"),
            1..=MAX_SUGGESTIONS => format!("no {what} matches \"{wanted}\"; there are: {listed}"),
            _ => format!("no {what} matches \"{wanted}\"; among the {count} are: {listed}"),
        })
    }
}

impl fmt::Display for NoMatch {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for NoMatch {}
