//! Finds the listings and source files in the dictionary.

use std::sync::Arc;

use foldhash::HashMap;

use crate::ModuleId;
use crate::entry::Entry;
use crate::key::Key;

/// An index that finds listings and source files by what they show, and adds up their sizes.
#[derive(Default)]
pub(crate) struct ListingIndex {
    pub functions: HashMap<(ModuleId, u64), Key>,
    pub files: HashMap<Arc<str>, Key>,
    pub listing_bytes: u64,
    pub file_bytes: u64,
}

impl ListingIndex {
    pub fn add(&mut self, key: Key, entry: &Entry) {
        match entry {
            Entry::Listing(listing) => {
                self.listing_bytes += entry.bytes();
                self.functions.insert((listing.module, listing.start), key);
            }
            Entry::SourceFile(file) => {
                self.file_bytes += entry.bytes();
                // A viewer has one text for a path. A program that was rebuilt brings a later one.
                let known = self.files.entry(file.path.clone()).or_insert(key);
                if file.text.is_some() {
                    *known = key;
                }
            }
            _ => {}
        }
    }

    pub fn remove(&mut self, key: Key, entry: &Entry) {
        match entry {
            Entry::Listing(listing) => {
                self.listing_bytes -= entry.bytes();
                self.functions.remove(&(listing.module, listing.start));
            }
            Entry::SourceFile(file) => {
                self.file_bytes -= entry.bytes();
                if self.files.get(&file.path) == Some(&key) {
                    self.files.remove(&file.path);
                }
            }
            _ => {}
        }
    }
}
