//! Programs, viewers and sandboxes for the end-to-end tests.
