//! Reads the statically defined probes (USDT) that a program declares in its notes.

use std::collections::BTreeSet;

use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::NoteIterator;

use super::site::Site;
use crate::address::{FileOffset, ModuleOffset};
use crate::arch::{Instruction, MachineCode};
use crate::elf::{Derived, Image};
use crate::limit::Limit;

/// The notes are read whole. With a larger section, the file has no probes.
const MAX_NOTES: Limit = Limit::new("USDT notes", 4 << 20);
const NOTE_NAME: &[u8] = b"stapsdt";
const NOTE_TYPE: u32 = 3;
/// A site is a nop of at most this many bytes, on any processor.
const MAX_NOP: u64 = 4;
/// The last words of the names of a pair.
const STARTS: [&str; 4] = ["start", "begin", "entry", "enter"];
const ENDS: [&str; 7] = ["done", "end", "return", "exit", "finish", "stop", "leave"];

/// One site of a USDT probe. A probe has several if its code was inlined or copied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UsdtProbe {
    pub provider: String,
    pub name: String,
    pub site: Site,
    /// A counter that the kernel has to raise, or the program skips the site.
    pub semaphore: Option<FileOffset>,
}

impl Image {
    /// Returns the sites that the file's notes declare, and that hold a nop.
    pub fn usdt_probes(&self) -> Vec<UsdtProbe> {
        let section = self.section(".note.stapsdt");
        let bytes = section.and_then(|it| self.read_section(it, MAX_NOTES).ok());
        let bytes = bytes.unwrap_or_default();
        let Ok(notes) = NoteIterator::<FileHeader64<LE>>::new(LE, 4, &bytes) else {
            return Vec::new();
        };
        let base = self.section(".stapsdt.base").map(|it| it.address);
        (notes.map_while(Result::ok))
            .filter(|note| note.name() == NOTE_NAME && note.n_type(LE) == NOTE_TYPE)
            .filter_map(|note| read_probe(self, note.desc(), base))
            .collect()
    }
}

/// The site of each of an image's USDT probes, with its semaphore.
pub(super) struct UsdtSites(BTreeSet<(FileOffset, Option<FileOffset>)>);

impl Derived for UsdtSites {
    fn read(image: &Image) -> Self {
        let probes = image.usdt_probes().into_iter();
        Self(
            probes
                .map(|it| (it.site.file_offset, it.semaphore))
                .collect(),
        )
    }
}

impl UsdtSites {
    pub fn contains(&self, site: FileOffset) -> bool {
        (self.0.range((site, None)..).next()).is_some_and(|it| it.0 == site)
    }

    /// Whether a probe agrees with the notes. The kernel keeps one semaphore for each site, and
    /// refuses every later probe there that names another.
    pub fn allows(&self, site: FileOffset, semaphore: Option<FileOffset>) -> bool {
        self.0.contains(&(site, semaphore)) || semaphore.is_none() && !self.contains(site)
    }
}

fn read_probe(image: &Image, note: &[u8], base: Option<u64>) -> Option<UsdtProbe> {
    let (words, strings) = note.split_first_chunk::<24>()?;
    let [address, stated_base, semaphore] =
        (words.as_chunks().0.first_chunk()?).map(u64::from_le_bytes);
    // A tool that moves the code after linking leaves the notes as they were.
    let shift = base.map_or(0, |it| it.wrapping_sub(stated_base));
    let address = address.wrapping_add(shift);
    let nop = Instruction::decode(&image.code(address, MAX_NOP), address).next()?;
    let mut strings = strings
        .split(|&byte| byte == 0)
        .map(String::from_utf8_lossy);
    Some(UsdtProbe {
        provider: strings.next()?.into_owned(),
        name: strings.next()?.into_owned(),
        site: Site::at(image, &nop).filter(|_| nop.is_padding())?,
        semaphore: match semaphore {
            0 => None,
            _ => Some(image.file_offset(ModuleOffset(semaphore.wrapping_add(shift)))?),
        },
    })
}

/// The names of two USDT probes that belong together.
#[derive(Clone, Debug, PartialEq)]
pub struct UsdtPair {
    pub provider: String,
    pub start: String,
    pub done: String,
    /// The part that the two names share.
    pub stem: String,
}

/// Returns the probes whose names mark the start and the end of one thing, such as `query__start`
/// and `query__done`.
pub fn usdt_pairs(probes: &[UsdtProbe]) -> Vec<UsdtPair> {
    let names: BTreeSet<_> = probes.iter().map(|it| (&*it.provider, &*it.name)).collect();
    let pair = |&(provider, start): &(&str, &str)| {
        let prefix = STARTS.iter().find_map(|it| start.strip_suffix(it))?;
        let stem = prefix.trim_end_matches(['_', '-']);
        (prefix.is_empty() || stem != prefix).then_some(())?;
        let mut ends = ENDS.iter().map(|end| format!("{prefix}{end}"));
        let done = ends.find(|it| names.contains(&(provider, it)))?;
        let stem = if stem.is_empty() { provider } else { stem };
        Some(UsdtPair {
            provider: provider.into(),
            start: start.into(),
            done,
            stem: stem.into(),
        })
    };
    names.iter().filter_map(pair).collect()
}
