//! An index of how the entries of one unit nest, since an entry does not refer to its parent.

use foldhash::HashMap;
use gimli::{DwTag, UnitOffset};

use super::budget::Budget;
use super::entries::{Entry, Place};

const CLASSES: [DwTag; 4] = [
    gimli::DW_TAG_class_type,
    gimli::DW_TAG_structure_type,
    gimli::DW_TAG_union_type,
    gimli::DW_TAG_enumeration_type,
];

/// The namespaces, classes and functions of one unit.
#[derive(Default)]
pub(super) struct Scopes {
    /// Each one that lies in another, with that other. They are in the order of the unit.
    parents: Vec<(UnitOffset, UnitOffset)>,
    /// These are by the offset of their class.
    pub lambdas: HashMap<UnitOffset, Lambda>,
    /// The start of each function that has code, with its entry.
    pub functions: Vec<(u64, UnitOffset)>,
    /// The start of a real instance of each function that is also inlined.
    pub instances: HashMap<Place, u64>,
    /// A unit without types, as from `-g1`, leaves out scopes and parameters too.
    pub has_types: bool,
}

/// The class that GCC makes for a lambda.
#[derive(Clone, Copy, Default)]
pub(super) struct Lambda {
    /// Its place among the lambdas of its scope, from 1 and in the order of the source.
    pub number: usize,
    pub call_operator: Option<UnitOffset>,
}

/// A scope whose end the walk has not reached.
struct OpenScope {
    depth: isize,
    offset: UnitOffset,
    is_unnamed_class: bool,
}

impl Scopes {
    /// Indexes the unit of `any`, as far as it can be read.
    pub fn of(any: &Entry) -> Self {
        Budget::grow(any.unit.header.length_including_self() as u64);
        let mut scopes = Self::default();
        scopes.walk(any);
        let in_source = scopes.lambdas.keys().filter_map(|&offset| {
            let class = any.at(offset)?;
            let place = [gimli::DW_AT_decl_line, gimli::DW_AT_decl_column];
            Some((
                scopes.parent(offset),
                place.map(|it| class.number(it)),
                offset,
            ))
        });
        let mut in_source = Vec::from_iter(in_source);
        in_source.sort_unstable();
        for of_scope in in_source.chunk_by(|a, b| a.0 == b.0) {
            for (index, &(.., offset)) in of_scope.iter().enumerate() {
                scopes.lambdas.entry(offset).or_default().number = index + 1;
            }
        }
        scopes
    }

    pub fn parent(&self, offset: UnitOffset) -> Option<UnitOffset> {
        let index = self.parents.binary_search_by_key(&offset, |it| it.0).ok()?;
        Some(self.parents[index].1)
    }

    fn walk(&mut self, any: &Entry) -> Option<()> {
        let (mut entries, mut open) = (any.unit.entries_raw(None).ok()?, Vec::<OpenScope>::new());
        while !entries.is_empty() {
            let (offset, depth) = (entries.next_offset(), entries.next_depth());
            let Some(abbreviation) = entries.read_abbreviation().ok()? else {
                continue;
            };
            entries.skip_attributes(abbreviation.attributes()).ok()?;
            let tag = abbreviation.tag();
            let (is_class, is_function) = (CLASSES.contains(&tag), tag == gimli::DW_TAG_subprogram);
            self.has_types |= is_class || tag == gimli::DW_TAG_base_type;
            if !is_class && !is_function && tag != gimli::DW_TAG_namespace {
                continue;
            }
            while open.pop_if(|it| it.depth >= depth).is_some() {}
            let has = |name| abbreviation.attributes().iter().any(|it| it.name() == name);
            if is_function && (has(gimli::DW_AT_low_pc) || has(gimli::DW_AT_ranges)) {
                self.add_function(&any.at(offset)?);
            }
            if let Some(parent) = open.last() {
                self.parents.push((offset, parent.offset));
                if is_function && parent.is_unnamed_class && has(gimli::DW_AT_artificial) {
                    self.add_member(parent.offset, &any.at(offset)?);
                }
            }
            open.push(OpenScope {
                depth,
                offset,
                is_unnamed_class: is_class && !has(gimli::DW_AT_name),
            });
        }
        Some(())
    }

    fn add_function(&mut self, function: &Entry) {
        // The linker leaves the functions that it discards at address zero.
        if let Some(start @ 1..) = function.start() {
            self.functions.push((start, function.die.offset()));
            self.instances
                .extend(function.origin().map(|it| (it, start)));
        }
    }

    fn add_member(&mut self, class: UnitOffset, member: &Entry) {
        let name = member.name().unwrap_or_default();
        if name.bytes().starts_with(b"operator()") {
            self.lambdas.entry(class).or_default().call_operator = Some(member.die.offset());
        } else if name.bytes().ends_with(b"<lambda>") {
            self.lambdas.entry(class).or_default();
        }
    }
}

/// The indexes of the units that have been asked about.
#[derive(Default)]
pub(super) struct UnitScopes(HashMap<Place, Scopes>);

impl UnitScopes {
    pub fn around(&mut self, entry: &Entry) -> &Scopes {
        (self.0.entry(entry.unit_place())).or_insert_with(|| Scopes::of(entry))
    }

    /// Returns the namespace, class or function that holds `entry`.
    pub fn parent<'a>(&mut self, entry: &Entry<'a>) -> Option<Entry<'a>> {
        entry.at(self.around(entry).parent(entry.die.offset())?)
    }
}
