//! Spells the name of a C++ function from its DWARF, as the demangler would from a linkage name.
//!
//! GCC writes no linkage name for what other files cannot call: lambdas, members of local classes,
//! static functions, and all in an anonymous namespace.

use super::demangle::{MAX_NAME, demangle, shortened};
use super::entries::{Entries, Entry};
use super::scopes::UnitScopes;

/// Scopes and types may refer to each other in a circle. Past either limit, `?` stands for the rest.
const MAX_DEPTH: usize = 32;
const MAX_STEPS: usize = 1024;
const UNKNOWN: &str = "?";
/// GCC's spellings of the integers, and the demangler's. One that holds another comes first.
const INTEGERS: [(&str, &str); 6] = [
    ("long long unsigned int", "unsigned long long"),
    ("long unsigned int", "unsigned long"),
    ("short unsigned int", "unsigned short"),
    ("__int128 unsigned", "unsigned __int128"),
    ("long int", "long"),
    ("short int", "short"),
];

/// Returns the name of a function with its scopes and its parameters.
pub(super) fn spell(function: Entry, entries: &mut Entries, scopes: &mut UnitScopes) -> String {
    let mut speller = Speller {
        entries,
        scopes,
        depth: 0,
        steps: 0,
    };
    let name = speller.qualified(function);
    shortened(
        &INTEGERS
            .iter()
            .fold(name, |name, (gcc, ours)| name.replace(gcc, ours)),
    )
}

struct Speller<'a> {
    entries: &'a mut Entries,
    scopes: &'a mut UnitScopes,
    depth: usize,
    steps: usize,
}

impl Speller<'_> {
    /// Spells a namespace, a class or a function.
    fn qualified(&mut self, entry: Entry) -> String {
        self.nest(|it| {
            let chain = it.entries.chain(entry);
            let declaration = chain.last()?;
            let is_function = declaration.die.tag() == gimli::DW_TAG_subprogram;
            if let Some(name) = chain
                .iter()
                .find_map(Entry::linkage_name)
                .filter(|_| is_function)
            {
                return Some(demangle(name.bytes()));
            }
            let name = chain.iter().find_map(name_of);
            // This is `main`, or a function with the linkage of C.
            if is_function && chain.iter().any(|it| it.has(gimli::DW_AT_external)) {
                return name;
            }
            let is_unnamed = !is_function && !declaration.has(gimli::DW_AT_name);
            let mut name = name.or_else(|| is_unnamed.then(|| it.unnamed(declaration)))?;
            if is_function {
                name += &it.signature(declaration);
            }
            Some(match it.scopes.parent(declaration) {
                Some(parent) => format!("{}::{name}", it.qualified(parent)),
                None => name,
            })
        })
    }

    fn unnamed(&mut self, scope: &Entry) -> String {
        let lambdas = &self.scopes.around(scope).lambdas;
        let Some(lambda) = lambdas.get(&scope.die.offset()).copied() else {
            return match scope.die.tag() {
                gimli::DW_TAG_namespace => "(anonymous namespace)".into(),
                _ => "{unnamed type}".into(),
            };
        };
        // The operator of a generic lambda is a template, whose instances have other parameters.
        let operator = (lambda.call_operator.and_then(|it| scope.at(it)))
            .filter(|it| name_of(it).is_some_and(|it| it == "operator()"));
        let parameters = operator.map_or("auto".into(), |it| self.parameters(&it).join(", "));
        format!("{{lambda({parameters})#{}}}", lambda.number)
    }

    fn signature(&mut self, function: &Entry) -> String {
        let this = (function.children())
            .find(|it| it.die.tag() == gimli::DW_TAG_formal_parameter)
            .filter(|it| it.has(gimli::DW_AT_artificial));
        let class = this.and_then(|it| self.unqualified_type_of(it));
        let class = class.and_then(|it| self.entries.follow(&it, gimli::DW_AT_type));
        let is_const = class.is_some_and(|it| it.die.tag() == gimli::DW_TAG_const_type);
        let parameters = self.parameters(function).join(", ");
        format!("({parameters}){}", if is_const { " const" } else { "" })
    }

    /// `list` is a function, a function's type or a pack of parameters.
    fn parameters(&mut self, list: &Entry) -> Vec<String> {
        let mut parameters = Vec::new();
        for child in list.children().take(MAX_STEPS) {
            match child.die.tag() {
                gimli::DW_TAG_formal_parameter if !child.has(gimli::DW_AT_artificial) => {
                    let ty = self.unqualified_type_of(child);
                    parameters.push(ty.map_or(UNKNOWN.into(), |it| self.ty(it)));
                }
                gimli::DW_TAG_GNU_formal_parameter_pack if child.children().next().is_some() => {
                    parameters.push(self.nest(|it| Some(it.parameters(&child).join(", "))));
                }
                gimli::DW_TAG_unspecified_parameters => parameters.push("...".into()),
                _ => {}
            }
        }
        parameters
    }

    /// A parameter's own `const` is no part of the function's signature.
    fn unqualified_type_of<'e>(&mut self, parameter: Entry<'e>) -> Option<Entry<'e>> {
        let next = |it: &Entry<'e>| self.entries.follow(it, gimli::DW_AT_type);
        let mut types = std::iter::successors(Some(parameter), next)
            .take(MAX_DEPTH)
            .skip(1);
        types.find(|it| {
            !matches!(
                it.die.tag(),
                gimli::DW_TAG_const_type | gimli::DW_TAG_restrict_type
            )
        })
    }

    fn ty(&mut self, ty: Entry) -> String {
        self.nest(|it| {
            let inner = it.entries.follow(&ty, gimli::DW_AT_type);
            let suffix = match ty.die.tag() {
                gimli::DW_TAG_base_type | gimli::DW_TAG_unspecified_type => return name_of(&ty),
                gimli::DW_TAG_typedef if inner.as_ref().is_some_and(is_unnamed_class) => {
                    return name_of(&ty);
                }
                gimli::DW_TAG_typedef | gimli::DW_TAG_restrict_type => "".into(),
                gimli::DW_TAG_const_type => " const".into(),
                gimli::DW_TAG_volatile_type => " volatile".into(),
                gimli::DW_TAG_pointer_type | gimli::DW_TAG_ptr_to_member_type => "*".into(),
                gimli::DW_TAG_reference_type => "&".into(),
                gimli::DW_TAG_rvalue_reference_type => "&&".into(),
                gimli::DW_TAG_array_type => " []".into(),
                gimli::DW_TAG_subroutine_type => format!(" ({})", it.parameters(&ty).join(", ")),
                _ => return Some(it.qualified(ty)),
            };
            Some(inner.map_or("void".into(), |inner| it.ty(inner)) + &suffix)
        })
    }

    fn nest(&mut self, spell: impl FnOnce(&mut Self) -> Option<String>) -> String {
        self.steps += 1;
        self.depth += 1;
        let has_room = self.depth <= MAX_DEPTH && self.steps <= MAX_STEPS;
        let mut text = (has_room.then(|| spell(self)).flatten()).unwrap_or_else(|| UNKNOWN.into());
        self.depth -= 1;
        text.truncate(text.ceil_char_boundary(MAX_NAME + 1));
        text
    }
}

pub(super) fn name_of(entry: &Entry) -> Option<String> {
    Some(String::from_utf8_lossy(entry.name()?.bytes()).into_owned())
}

/// Such a class goes by the name of the typedef that declares it.
fn is_unnamed_class(ty: &Entry) -> bool {
    !ty.has(gimli::DW_AT_name) && ty.has(gimli::DW_AT_linkage_name)
}
