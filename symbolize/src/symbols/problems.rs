//! Collects the reasons why a module lacks names or lines.

use std::cell::RefCell;
use std::fmt::Display;
use std::path::Path;

use crate::error::{Error, Result};

/// A damaged file can fail in a new way at every address. Past this many problems, a last one says
/// that there are more.
const MAX_PROBLEMS: usize = 8;

/// The distinct problems of one module, as sentences for the user.
#[derive(Default)]
pub(super) struct Problems(pub RefCell<Vec<String>>);

impl Problems {
    pub fn or_note<T: Default>(&self, result: Result<T>) -> T {
        result
            .inspect_err(|error| self.note(error))
            .unwrap_or_default()
    }

    pub fn refuse(&self, file: &Path, reason: &Error) {
        self.note(format_args!("not using {}: {reason}", file.display()));
    }

    pub fn note(&self, problem: impl Display) {
        let (mut problems, text) = (self.0.borrow_mut(), problem.to_string());
        match problems.len() {
            _ if problems.contains(&text) => {}
            ..MAX_PROBLEMS => problems.push(text),
            MAX_PROBLEMS => problems.push("it has further problems, which are not listed".into()),
            _ => {}
        }
    }
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn the_last_problem_says_that_there_are_more() {
        let problems = Problems::default();
        (0..100).for_each(|number| problems.note(number));
        let problems = problems.0.into_inner();
        assert!(problems.len() == 9 && problems[8].contains("further problems"));
    }
}
