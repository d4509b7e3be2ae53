//! The three kinds of number that locate a byte of a program.
//!
//! A mapping relates a [`ProcessAddress`] to a [`FileOffset`], and an ELF segment relates that to a
//! [`ModuleOffset`]. Private code that reads the tables or the instructions of a single image sees
//! only module offsets, and keeps them as the plain `u64` that gimli and the decoder use.

use std::fmt;

macro_rules! address_kind {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        // Processes and files are untrusted, so no operation may panic on overflow.
        impl $name {
            #[inline]
            pub const fn wrapping_add(self, bytes: u64) -> Self {
                Self(self.0.wrapping_add(bytes))
            }

            #[inline]
            pub const fn wrapping_add_signed(self, bytes: i64) -> Self {
                Self(self.0.wrapping_add_signed(bytes))
            }

            #[inline]
            pub const fn wrapping_sub(self, bytes: u64) -> Self {
                Self(self.0.wrapping_sub(bytes))
            }

            #[inline]
            pub const fn saturating_add(self, bytes: u64) -> Self {
                Self(self.0.saturating_add(bytes))
            }

            /// Returns the distance from `start`, or `None` if `start` is higher.
            #[inline]
            pub const fn bytes_after(self, start: Self) -> Option<u64> {
                self.0.checked_sub(start.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({:#x})", stringify!($name), self.0)
            }
        }
    };
}

address_kind! {
    /// A virtual address in a running process, as registers and `/proc/PID/maps` have it.
    ProcessAddress
}

address_kind! {
    /// A place in a module as it was linked: the ELF virtual address that symbols, unwind tables
    /// and DWARF use. For a PE image it includes the preferred base. It is the same in every process, wherever the module is loaded.
    ModuleOffset
}

address_kind! {
    /// The number of bytes from the start of a file.
    FileOffset
}
