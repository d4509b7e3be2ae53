//! What DWARF says of the variables at one place in the code, and of the call there.

use addr2line::Context;
use gimli::{AttributeValue, Operation};

use super::entries::{Entry, EntryReader};
use super::program::Program;
use super::scalar::{Type, constant, short_name};
use crate::symbols::reader::Reader;
use crate::symbols::suffix::is_clone;

/// Further variables of one frame, with its inlined functions, are left out.
const MAX_VARIABLES: usize = 256;
/// Blocks that are nested deeper are left out.
const MAX_BLOCK_DEPTH: usize = 64;
/// No calling convention passes more values in registers.
const MAX_PARAMETERS: usize = 32;

/// The variables that are in scope at one place, with all that it takes to evaluate them.
pub struct Scopes {
    /// The variables of each function, the innermost inlined one first.
    pub(super) functions: Vec<Vec<Declared>>,
    pub(super) frame_base: Option<Program>,
    /// The offset of the real function's first instruction.
    pub(super) entry: u64,
    /// The names by which a call may refer to the function. A compiler's clone has none.
    pub(super) names: Vec<String>,
    /// Whether it makes tail calls, and so may have been entered again since it was called.
    pub(super) has_tail_calls: bool,
    /// Whether a location during a call names a scratch register only if the callee leaves that
    /// alone. gcc sees to that, and clang does not.
    pub(super) tracks_scratch_registers: bool,
    /// The call that returns right after this place.
    pub(super) call: Option<Call>,
}

/// An argument or a local.
pub(super) struct Declared {
    pub name: String,
    pub is_argument: bool,
    pub kind: Type,
    pub place: Place,
}

/// Where a variable's value is.
pub(super) enum Place {
    Nowhere,
    Constant(Vec<u8>),
    Computed(Program),
    Unknown,
}

/// A call, with the values that the caller can still tell that it passed.
pub(super) struct Call {
    pub callee: Option<Callee>,
    pub parameters: Vec<(Parameter, Option<Program>)>,
}

/// How a call names the function that it calls.
pub(super) enum Callee {
    Offset(u64),
    Name(String),
    Computed(Option<Program>),
}

/// How a call passes a value: in a register, or not at all if the callee's clone lacks the
/// parameter with this [id](Entry::id).
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Parameter {
    Register(gimli::Register),
    Removed(usize),
}

impl Scopes {
    /// The context must have looked `address` up before, so that its split unit is loaded. `symbol`
    /// is the symbol table's name for the function.
    pub(in crate::symbols) fn read(
        reader: &EntryReader,
        context: &Context<Reader>,
        address: u64,
        symbol: Option<&[u8]>,
    ) -> Option<Self> {
        let unit = context.find_dwarf_and_unit(address).skip_all_loads()?;
        // Go's calls preserve no register, which its unwind rules do not say.
        let root = reader.entry(unit, unit.header.root_offset())?;
        let language = root.own(gimli::DW_AT_language);
        (!matches!(language, Some(AttributeValue::Language(gimli::DW_LANG_Go)))).then_some(())?;
        let mut frames = context.find_frames(address).skip_all_loads().ok()?;
        let (mut functions, mut real, mut room) = (Vec::new(), None, MAX_VARIABLES);
        while let Some(frame) = frames.next().ok()? {
            let function = reader.entry(unit, frame.dw_die_offset?)?;
            functions.push(declared(&function, address, &mut room));
            real = Some(function);
        }
        let real = real?;
        let (mut has_tail_calls, mut call) = (false, None);
        let is_whole = real.for_descendants(|entry| {
            if matches!(
                entry.tag(),
                gimli::DW_TAG_call_site | gimli::DW_TAG_GNU_call_site
            ) {
                let flags = [gimli::DW_AT_call_tail_call, gimli::DW_AT_GNU_tail_call];
                has_tail_calls |= flags.iter().any(|&it| entry.raw.has_attr(it));
                if return_address(&entry) == address.checked_add(1) {
                    call = Some(Call::read(&entry));
                }
            }
        });
        let entry = real.ranges().next()?.begin;
        let own_name =
            symbol.map(|it| String::from_utf8_lossy(it.strip_suffix(b".cold").unwrap_or(it)));
        let own_name = own_name.filter(|it| !is_clone(it.as_bytes()));
        let names = own_name.map(|it| [it.into()].into_iter().chain(linkage_name(&real)).collect());
        Some(Self {
            functions,
            frame_base: Program::of(&real, &[gimli::DW_AT_frame_base]),
            entry,
            names: names.unwrap_or_default(),
            has_tail_calls: has_tail_calls || is_whole.is_none(),
            tracks_scratch_registers: root
                .text(gimli::DW_AT_producer)
                .is_some_and(|it| it.starts_with("GNU ")),
            call,
        })
    }
}

/// Lists a function's arguments as it declares them, and then its locals from the innermost block
/// outwards.
fn declared(function: &Entry, address: u64, room: &mut usize) -> Vec<Declared> {
    let mut entries = Vec::new();
    add_in_scope(function, address, MAX_BLOCK_DEPTH, &mut entries);
    let is_argument = |it: &Entry| it.tag() == gimli::DW_TAG_formal_parameter;
    entries.sort_by_cached_key(|it| match is_argument(it) {
        true => it
            .follow(gimli::DW_AT_abstract_origin)
            .map_or(it.id(), |it| it.id()),
        false => usize::MAX,
    });
    let describe = |entry: &Entry| {
        let (is_argument, kind) = (is_argument(entry), Type::of(entry));
        (is_argument || !matches!(kind, Type::Compound)).then_some(())?;
        Some(Declared {
            name: short_name(entry)?,
            is_argument,
            kind,
            place: Place::of(entry, address).unwrap_or(Place::Unknown),
        })
    };
    let found = Vec::from_iter(entries.iter().filter_map(describe).take(*room));
    *room -= found.len();
    found
}

fn add_in_scope<'a>(scope: &Entry<'a>, address: u64, depth: usize, found: &mut Vec<Entry<'a>>) {
    let is_variable = |it: &Entry| {
        matches!(
            it.tag(),
            gimli::DW_TAG_formal_parameter | gimli::DW_TAG_variable
        ) && !it.raw.has_attr(gimli::DW_AT_declaration)
    };
    let children = scope.children();
    let is_entered = |it: &&Entry| {
        it.tag() == gimli::DW_TAG_lexical_block
            && it.ranges().any(|it| (it.begin..it.end).contains(&address))
    };
    if let Some(block) = children.iter().find(is_entered).filter(|_| depth > 0) {
        add_in_scope(block, address, depth - 1, found);
    }
    // An instance of an inlined function leaves out the variables that have no code at all.
    let origin = |it: &Entry<'a>| it.follow(gimli::DW_AT_abstract_origin);
    let present = children.iter().chain(&*found).filter_map(origin);
    let present = foldhash::HashSet::from_iter(present.map(|it| it.id()));
    let absent = origin(scope)
        .map(|it| it.children())
        .unwrap_or_default()
        .into_iter();
    let absent = absent.filter(|it| !present.contains(&it.id()));
    found.extend(
        children
            .into_iter()
            .chain(absent)
            .filter(is_variable)
            .take(MAX_VARIABLES),
    );
}

impl Place {
    fn of(variable: &Entry, address: u64) -> Option<Self> {
        if let Some(holder) = variable.holder_of(gimli::DW_AT_const_value) {
            return constant(holder.own(gimli::DW_AT_const_value)?).map(Self::Constant);
        }
        let Some(holder) = variable.holder_of(gimli::DW_AT_location) else {
            return Some(Self::Nowhere);
        };
        let location = holder.own(gimli::DW_AT_location)?;
        let mut expression = location.exprloc_value();
        if expression.is_none() {
            let mut list = holder.unit.attr_locations(location).ok()??;
            while expression.is_none()
                && let Some(it) = list.next().ok()?
            {
                expression = (it.range.begin..it.range.end)
                    .contains(&address)
                    .then_some(it.data);
            }
        }
        match expression.filter(|it| !it.0.bytes().is_empty()) {
            Some(expression) => Program::new(&holder, expression).map(Self::Computed),
            None => Some(Self::Nowhere),
        }
    }
}

impl Call {
    fn read(site: &Entry) -> Self {
        let targets = [gimli::DW_AT_call_target, gimli::DW_AT_GNU_call_site_target];
        let origin = (site.follow(gimli::DW_AT_call_origin))
            .or_else(|| site.follow(gimli::DW_AT_abstract_origin));
        let callee = match origin {
            _ if targets.iter().any(|&it| site.raw.has_attr(it)) => {
                Some(Callee::Computed(Program::of(site, &targets)))
            }
            Some(origin) => match origin.ranges().next() {
                Some(range) => Some(Callee::Offset(range.begin)),
                None => (origin.holder_of(gimli::DW_AT_declaration))
                    .and_then(|_| linkage_name(&origin))
                    .map(Callee::Name),
            },
            None => None,
        };
        let parameter = |entry: &Entry| {
            let removed = (entry.follow(gimli::DW_AT_call_parameter))
                .or_else(|| entry.follow(gimli::DW_AT_abstract_origin));
            let key = match entry.own(gimli::DW_AT_location) {
                Some(location) => {
                    let mut operations =
                        location.exprloc_value()?.operations(entry.unit.encoding());
                    let Operation::Register { register } = operations.next().ok()?? else {
                        return None;
                    };
                    Parameter::Register(register)
                }
                None => Parameter::Removed(removed?.id()),
            };
            let values = [gimli::DW_AT_call_value, gimli::DW_AT_GNU_call_site_value];
            Some((key, Program::of(entry, &values).map(Program::into_location)))
        };
        let parameters = site
            .children()
            .iter()
            .take(MAX_PARAMETERS)
            .filter_map(parameter)
            .collect();
        Self { callee, parameters }
    }
}

fn return_address(site: &Entry) -> Option<u64> {
    let address = site
        .own(gimli::DW_AT_call_return_pc)
        .or_else(|| site.own(gimli::DW_AT_low_pc));
    site.unit.attr_address(address?).ok()?
}

fn linkage_name(function: &Entry) -> Option<String> {
    let names = [
        gimli::DW_AT_linkage_name,
        gimli::DW_AT_MIPS_linkage_name,
        gimli::DW_AT_name,
    ];
    names.into_iter().find_map(|it| function.text(it))
}
