//! ELF identity, stack unwinding and names.
