//! Tells the calls of a split-off part that only go on with a call of its function.

/// The function that a part such as `f.part.0` was split from. It is empty for other functions.
///
/// Other callers reach the part too, where the compiler has inlined the rest of the function.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    /// The return address of each of its calls of the part, as a distance from the part's entry site.
    pub(super) returns: Vec<u64>,
}

impl Owner {
    /// Returns whether a hit of the part's entry belongs to a call that the owner's own probes
    /// time. Both addresses are those in the process.
    pub fn is_entered_from_owner(&self, entry_address: u64, return_address: u64) -> bool {
        (self.returns).contains(&return_address.wrapping_sub(entry_address))
    }
}
