//! The functions whose machine code a viewer may ask for, and the addresses that it finds in it.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tracyd_recording::{
    Frame, Listing, MAX_LISTING_CODE, ModuleId, Recording, SourceFrame, Symbol,
};

/// The functions that one viewer knows, by which its queries for machine code are answered.
#[derive(Default)]
pub struct ServedCode {
    /// The functions that the viewer was told of, by address.
    functions: BTreeMap<u64, KnownFunction>,
    /// Where sent code branches to, each with the address of a function that does.
    targets: HashMap<u64, u64>,
    /// The innermost address of the program in each stack.
    leaves: HashSet<u64>,
}

struct KnownFunction {
    module: ModuleId,
    start: u64,
    size: u64,
    is_leaf: bool,
}

impl ServedCode {
    pub fn add_leaf(&mut self, address: u64) {
        self.leaves.insert(address);
    }

    /// The viewer is told that `frame`, at `address`, lies in this function.
    pub fn add_function(&mut self, address: u64, frame: Frame, (start, size): (u64, u64)) {
        if (1..=MAX_LISTING_CODE).contains(&size) {
            let function = self.functions.entry(start).or_insert(KnownFunction {
                module: frame.module,
                start: frame.offset - (address - start),
                size,
                is_leaf: false,
            });
            function.is_leaf |= self.leaves.contains(&address);
        }
    }

    /// Whether the recording may be about to get the listing of the function at `address`.
    pub fn is_expected(&self, address: u64, recording: &Recording) -> bool {
        self.functions.get(&address).is_some_and(|it| it.is_leaf)
            && self.listing(address, recording).is_none()
    }

    /// The place of the function's first instruction.
    pub fn first_line(&self, address: u64, recording: &Recording) -> Option<SourceFrame> {
        let (function, listing) = self.listing(address, recording)?;
        listing.symbol(function.start)?.frames.pop()
    }

    /// The listing whose code answers a query.
    pub fn serve(
        &mut self,
        address: u64,
        size: u32,
        recording: &Recording,
    ) -> Option<Arc<Listing>> {
        let (function, listing) = self.listing(address, recording)?;
        let base = address.wrapping_sub(function.start);
        (listing.code().len() == size as usize).then_some(())?;
        let targets = listing.targets().map(|it| (base.wrapping_add(it), address));
        self.targets.extend(targets);
        Some(listing)
    }

    /// The names at an instruction or a branch target.
    pub fn find(&self, address: u64, recording: &Recording) -> Option<(Frame, Arc<Symbol>)> {
        let around = self.functions.range(..=address).next_back();
        let around = around.filter(|&(start, it)| address - start < it.size);
        let mut starts = around
            .map(|it| it.0)
            .into_iter()
            .chain(self.targets.get(&address));
        starts.find_map(|&start| {
            let (function, listing) = self.listing(start, recording)?;
            let frame = Frame {
                module: function.module,
                offset: function.start.wrapping_add(address.wrapping_sub(start)),
            };
            Some((frame, Arc::new(listing.symbol(frame.offset)?)))
        })
    }

    fn listing(
        &self,
        address: u64,
        recording: &Recording,
    ) -> Option<(&KnownFunction, Arc<Listing>)> {
        let function = self.functions.get(&address)?;
        Some((
            function,
            recording.listing(function.module, function.start)?,
        ))
    }
}
