//! The end-to-end tests that `make test-limits` runs under caps on memory and time.
//!
//! The program `e2e` has these modules too, so `make test` does not build this one.

#[allow(dead_code, reason = "the other test programs use the rest")]
mod helpers;

mod capture {
    mod churn;
    mod limits;
    mod pid_namespace;
}

mod cli {
    mod inheritance;
}

mod service {
    mod clients;
    mod limits;
}

mod viewer {
    mod peers;
}
