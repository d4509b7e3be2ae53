//! Cuts the kernel's BTF down to the types that the probes use.
//!
//! The loader parses all that it is given, and searches it once for each of the probes' types. With
//! a whole kernel's, that takes longer than the verifier does.

use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::iter::StepBy;
use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";

#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    magic_and_version: u32,
    length: u32,
    types_offset: u32,
    types_length: u32,
    strings_offset: u32,
    strings_length: u32,
}

/// How much follows a type of one kind: `fixed` bytes, and `each` for every one of its count.
#[derive(FromBytes, Immutable)]
#[repr(C)]
struct Layout {
    fixed: u8,
    each: u8,
    _flags: [u8; 2],
}

// The kinds of `include/uapi/linux/btf.h`.
const INT: u32 = 1;
const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const RESTRICT: u32 = 11;
const FUNCTION: u32 = 12;
const PROTOTYPE: u32 = 13;
const VARIABLE: u32 = 14;
const SECTION: u32 = 15;
const DECLARATION_TAG: u32 = 17;
const TYPE_TAG: u32 = 18;
const ENUM64: u32 = 19;

/// Every type has at least this many words.
const FIRST_WORDS: usize = 3;

/// The types of a BTF file, split up but not decoded.
pub(crate) struct KernelTypes<'a> {
    header: Header,
    /// Each begins with its name, its kind and count, and its size or the type that it refers to.
    types: Vec<&'a [u32]>,
    strings: &'a [u8],
}

impl<'a> KernelTypes<'a> {
    /// `bytes` must be aligned to four bytes.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        let body = bytes.get(header.length as usize..)?;
        let part = |offset: u32, length: u32| body.get(offset as usize..)?.get(..length as usize);
        let mut words =
            <[u32]>::ref_from_bytes(part(header.types_offset, header.types_length)?).ok()?;
        // Newer headers go on with the place of a table, by which unknown kinds can be skipped.
        let layout_words = |kind: u32, count: usize| {
            let rest = bytes.get(size_of::<Header>()..header.length as usize)?;
            let ([offset, length], _) = <[u32; 2]>::read_from_prefix(rest).ok()?;
            let layouts = <[Layout]>::ref_from_bytes(part(offset, length)?).ok()?;
            let layout = layouts.get(kind as usize)?;
            Some((usize::from(layout.fixed) + usize::from(layout.each) * count) / size_of::<u32>())
        };
        let mut types = Vec::new();
        while words.len() >= FIRST_WORDS {
            let count = words[1] as usize & 0xff_ffff;
            let more = match kind(words) {
                INT | VARIABLE | DECLARATION_TAG => 1,
                ARRAY => 3,
                ENUM | PROTOTYPE => 2 * count,
                STRUCT | UNION | SECTION | ENUM64 => 3 * count,
                ..=ENUM64 => 0,
                unknown => layout_words(unknown, count)?,
            };
            types.push(words.split_off(..FIRST_WORDS + more)?);
        }
        let strings = part(header.strings_offset, header.strings_length)?;
        Some(Self {
            header,
            types,
            strings,
        })
    }

    /// Lists the names of the structures, unions, enumerations and typedefs, without the `___`
    /// suffix that tells variants apart.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let named = self
            .types
            .iter()
            .filter(|it| matches!(kind(it), STRUCT | UNION | ENUM | TYPEDEF));
        named.filter_map(|it| self.name(it)?.to_str().ok()?.split("___").next())
    }

    /// Returns the types and functions that have one of these names, each with its number.
    pub fn find(&self, names: &[&str]) -> Vec<(&str, u32)> {
        // Most names differ from all that are wanted in their first bytes, which are quick to look up.
        let start = |name: &[u8]| Some(usize::from(u16::from_ne_bytes(*name.first_chunk()?)));
        let mut is_start = vec![false; 1 << u16::BITS];
        (names.iter().filter_map(|it| start(it.as_bytes()))).for_each(|it| is_start[it] = true);
        let names: HashSet<_> = names.iter().collect();
        let found = self.types.iter().zip(1..).filter_map(|(words, id)| {
            (kind(words) <= ENUM64 && is_start[start(self.strings.get(words[0] as usize..)?)?])
                .then_some(())?;
            let name = self.name(words)?.to_str().ok()?;
            names.contains(&name).then_some((name, id))
        });
        found.collect()
    }

    /// Whether a program can be attached to this type. A structure may share an iterator's name.
    pub fn is_hook(&self, id: u32) -> bool {
        matches!(kind(self.types[id as usize - 1]), FUNCTION | TYPEDEF)
    }

    /// BTF of these types, and of all that they hold by value. They get new numbers.
    pub fn keeping(&self, ids: impl Iterator<Item = u32>) -> Vec<u8> {
        // Void has the number 0, and no entry. It stands in for each type that is left out.
        let (mut new_ids, mut kept) = (HashMap::from([(0, 0)]), Vec::new());
        let mut pending = Vec::from_iter(ids);
        while let Some(id) = pending.pop() {
            let words = self.types.get((id as usize).wrapping_sub(1));
            let is_type = |words: &&&[u32]| kind(words) != FUNCTION && kind(words) != VARIABLE;
            if let Some(&words) = words.filter(is_type).filter(|_| !new_ids.contains_key(&id)) {
                kept.push(words);
                new_ids.insert(id, kept.len() as u32);
                pending.extend(parts(words).map(|at| words[at]));
            }
        }
        let (mut words, mut strings) = (Vec::new(), vec![0]);
        for own in kept {
            let mut own = own.to_vec();
            for at in parts(&own) {
                own[at] = new_ids.get(&own[at]).copied().unwrap_or(0);
            }
            if kind(&own) == POINTER {
                own[2] = 0;
            }
            let members = match kind(&own) {
                STRUCT | UNION | ENUM64 => (3..own.len()).step_by(3),
                ENUM => (3..own.len()).step_by(2),
                _ => (0..0).step_by(1),
            };
            for at in members.chain([0]) {
                let name = self.name(&own[at..]);
                own[at] = name.map_or(0, |_| strings.len() as u32);
                strings.extend(name.map_or(&[][..], CStr::to_bytes_with_nul));
            }
            words.extend(own);
        }
        let types_length = words.as_bytes().len() as u32;
        let header = Header {
            length: size_of::<Header>() as u32,
            types_offset: 0,
            types_length,
            strings_offset: types_length,
            strings_length: strings.len() as u32,
            ..self.header
        };
        [header.as_bytes(), words.as_bytes(), &strings].concat()
    }

    fn name(&self, words: &[u32]) -> Option<&CStr> {
        let offset = Some(words[0] as usize).filter(|&it| it != 0)?;
        CStr::from_bytes_until_nul(self.strings.get(offset..)?).ok()
    }
}

/// The indexes of the words that have the numbers of the types which this one holds by value.
fn parts(words: &[u32]) -> StepBy<Range<usize>> {
    match kind(words) {
        ARRAY => (3..5).step_by(1),
        STRUCT | UNION => (4..words.len()).step_by(3),
        TYPEDEF..=RESTRICT | TYPE_TAG => (2..3).step_by(1),
        _ => (0..0).step_by(1),
    }
}

fn kind(words: &[u32]) -> u32 {
    words[1] >> 24 & 0x7f
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut_down(all: &KernelTypes, name: &str) -> Vec<u8> {
        all.keeping(all.find(&[name]).into_iter().map(|it| it.1))
    }

    #[test]
    fn kept_types_have_their_members_and_their_parts() {
        let bytes = std::fs::read("/sys/kernel/btf/vmlinux").unwrap();
        let all = KernelTypes::parse(&bytes).unwrap();
        let bytes = cut_down(&all, "task_struct");
        let kept = KernelTypes::parse(&bytes).unwrap();
        let members = |types: &KernelTypes, name| {
            let words = types.types[types.find(&[name])[0].1 as usize - 1];
            let name = |words: &[u32]| types.name(words).map(CStr::to_owned);
            let of_type = |id: u32| name(types.types[id as usize - 1]);
            Vec::from_iter(
                words[3..]
                    .chunks(3)
                    .map(|it| (name(it), of_type(it[1]), it[2])),
            )
        };
        for name in ["task_struct", "thread_struct"] {
            assert_eq!(members(&kept, name), members(&all, name));
        }
        assert_eq!(kept.find(&["sigset_t", "mm_struct"]).len(), 1);
    }

    #[test]
    fn an_unknown_kind_is_skipped_by_its_layout() {
        let header = [0x1_eb9f, 32, 0, 40, 124, 4, 40, 84];
        let (unknown, int) = ([1, 20 << 24 | 2, 0, 7, 7, 7], [1, INT << 24, 4, 32]);
        let mut layouts = [0; 21];
        layouts[20] = u32::from_le_bytes([4, 4, 0, 0]);
        let strings = [u32::from_le_bytes(*b"\0ab\0")];
        let words = [&header[..], &unknown, &int, &layouts, &strings].concat();
        let kept = cut_down(&KernelTypes::parse(words.as_bytes()).unwrap(), "ab");
        assert_eq!(KernelTypes::parse(&kept).unwrap().types, [&int]);
    }
}
