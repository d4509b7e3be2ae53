//! Cuts the kernel's BTF down to the types that the probes use.
//!
//! The loader parses all that it is given, and searches it once for each of the probes' types. With
//! a whole kernel's, that takes longer than the verifier does.

use std::collections::BTreeSet;
use std::ffi::CStr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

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
const PROTOTYPE: u32 = 13;
const VARIABLE: u32 = 14;
const SECTION: u32 = 15;
const DECLARATION_TAG: u32 = 17;
const TYPE_TAG: u32 = 18;
const ENUM64: u32 = 19;

/// Stands in for each type that is left out, since a probe is attached by a type's number.
const VOID_POINTER: [u32; 3] = [0, POINTER << 24, 0];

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
        while words.len() >= VOID_POINTER.len() {
            let count = words[1] as usize & 0xff_ffff;
            let more = match kind(words) {
                INT | VARIABLE | DECLARATION_TAG => 1,
                ARRAY => 3,
                ENUM | PROTOTYPE => 2 * count,
                STRUCT | UNION | SECTION | ENUM64 => 3 * count,
                ..=ENUM64 => 0,
                unknown => layout_words(unknown, count)?,
            };
            types.push(words.split_off(..VOID_POINTER.len() + more)?);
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

    /// BTF of the types with these names, and of all that they hold by value.
    pub fn keeping(&self, names: &[&str]) -> Vec<u8> {
        let names: BTreeSet<_> = names.iter().map(|it| (it.len(), it.as_bytes())).collect();
        // Lengths compare quicker than text.
        let is_wanted = |name: &CStr| names.contains(&(name.count_bytes(), name.to_bytes()));
        let mut pending: Vec<u32> = (self.types.iter().zip(1..))
            .filter(|(words, _)| kind(words) <= ENUM64 && self.name(words).is_some_and(is_wanted))
            .map(|(_, id)| id)
            .collect();
        let mut is_kept = vec![false; self.types.len()];
        while let Some(id) = pending.pop() {
            // Void has the number 0, and no entry.
            let index = (id as usize).wrapping_sub(1);
            let Some(words) = self.types.get(index).filter(|_| !is_kept[index]) else {
                continue;
            };
            is_kept[index] = true;
            match kind(words) {
                ARRAY => pending.extend(&words[3..5]),
                STRUCT | UNION => pending.extend(words[3..].chunks(3).map(|member| member[1])),
                TYPEDEF..=RESTRICT | TYPE_TAG => pending.push(words[2]),
                _ => {}
            }
        }
        let mut words = Vec::new();
        for (own, is_kept) in self.types.iter().zip(is_kept) {
            words.extend_from_slice(if is_kept { own } else { &VOID_POINTER });
        }
        let types_length = words.as_bytes().len() as u32;
        let header = Header {
            length: size_of::<Header>() as u32,
            types_offset: 0,
            types_length,
            strings_offset: types_length,
            ..self.header
        };
        [header.as_bytes(), words.as_bytes(), self.strings].concat()
    }

    fn name(&self, words: &[u32]) -> Option<&CStr> {
        let offset = Some(words[0] as usize).filter(|&it| it != 0)?;
        CStr::from_bytes_until_nul(self.strings.get(offset..)?).ok()
    }
}

fn kind(words: &[u32]) -> u32 {
    words[1] >> 24 & 0x7f
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kept_types_have_their_numbers_and_their_parts() {
        let bytes = std::fs::read("/sys/kernel/btf/vmlinux").unwrap();
        let all = KernelTypes::parse(&bytes).unwrap();
        let bytes = all.keeping(&["task_struct"]);
        let kept = KernelTypes::parse(&bytes).unwrap();
        let place = |types: &KernelTypes, name| {
            types
                .types
                .iter()
                .position(|it| types.name(it) == Some(name))
        };
        for name in [c"task_struct", c"thread_struct", c"sigset_t"] {
            let index = place(&all, name).unwrap();
            assert_eq!(kept.types[index], all.types[index]);
        }
        assert_eq!(place(&kept, c"mm_struct"), None);
    }

    #[test]
    fn an_unknown_kind_is_skipped_by_its_layout() {
        let header = [0x1_eb9f, 32, 0, 40, 124, 4, 40, 84];
        let (unknown, int) = ([1, 20 << 24 | 2, 0, 7, 7, 7], [1, INT << 24, 4, 32]);
        let mut layouts = [0; 21];
        layouts[20] = u32::from_le_bytes([4, 4, 0, 0]);
        let strings = [u32::from_le_bytes(*b"\0ab\0")];
        let words = [&header[..], &unknown, &int, &layouts, &strings].concat();
        let kept = KernelTypes::parse(words.as_bytes())
            .unwrap()
            .keeping(&["ab"]);
        assert_eq!(
            KernelTypes::parse(&kept).unwrap().types,
            [&VOID_POINTER[..], &int]
        );
    }
}
