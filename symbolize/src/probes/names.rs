//! The shorter ways to spell a demangled name.

use crate::symbols::without_suffixes;

const QUALIFIERS: [&str; 4] = [" const", " volatile", " restrict", "&"];
const OPERATOR: &str = "operator";
/// The operators whose symbols look like brackets. A longer one is before its prefixes.
const BRACKET_OPERATORS: [&str; 13] = [
    "<=>", "<<=", ">>=", "<<", ">>", "<=", ">=", "->*", "->", "<", ">", "[]", "()",
];

/// Returns `name` without its C++ parameters, the qualifiers after them, or a compiler's suffix.
pub(super) fn qualified(name: &str) -> &str {
    // The suffixes are ASCII, so the cut is between characters.
    let name = &name[..without_suffixes(name.as_bytes()).len()];
    let mut rest = name;
    while let Some(shorter) = QUALIFIERS
        .iter()
        .find_map(|it| rest.trim_end().strip_suffix(it))
    {
        rest = shorter;
    }
    let rest = rest.trim_end();
    if !rest.ends_with(')') {
        return name;
    }
    let mut depth = 0;
    let opening = rest.bytes().rposition(|byte| {
        depth += i32::from(byte == b')') - i32::from(byte == b'(');
        depth == 0
    });
    match opening.map(|index| &rest[..index]) {
        Some(before) if !before.is_empty() && !ends_with_operator(before) => before,
        _ => name,
    }
}

/// Returns a qualified name without template or generic arguments, ABI tags or anonymous
/// namespaces.
pub(super) fn bare(name: &str) -> String {
    let name = name.replace("(anonymous namespace)::", "");
    let (mut output, mut rest) = (String::new(), name.as_str());
    while let Some(next) = rest.chars().next() {
        let operator = || BRACKET_OPERATORS.iter().find(|it| rest.starts_with(**it));
        if let Some(operator) = ends_with_operator(&output).then(operator).flatten() {
            output.push_str(operator);
            rest = rest[operator.len()..].trim_start();
        } else if matches!(next, '<' | '[') && !output.is_empty() && !rest.starts_with("[]") {
            rest = split_brackets(rest).map_or("", |(_, after)| after);
            // Rust writes `f::<T>`.
            output.truncate(output.strip_suffix("::").unwrap_or(&output).len());
        } else {
            output.push(next);
            rest = &rest[next.len_utf8()..];
        }
    }
    output
}

/// Returns `Type::method` for Rust's `<Type as Trait>::method`, `<Type>::method` and
/// `module::<impl Trait for Type>::method`.
pub(super) fn method_path(name: &str) -> Option<String> {
    let start = if name.starts_with('<') {
        0
    } else {
        name.find("<impl ")?
    };
    let (inside, method) = split_brackets(&name[start..])?;
    let owner = match inside.strip_prefix("impl ") {
        Some(rest) => rest.split_once(" for ").map_or(rest, |(_, owner)| owner),
        None => inside
            .rsplit_once(" as ")
            .map_or(inside, |(owner, _)| owner),
    };
    Some(format!("{owner}{method}"))
}

/// Returns the shortest spelling of a demangled name that a pattern matches.
pub(super) fn shortest(name: &str) -> String {
    let name = qualified(name);
    bare(method_path(name).as_deref().unwrap_or(name))
}

pub(super) fn is_identifier(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn ends_with_operator(text: &str) -> bool {
    (text.strip_suffix(OPERATOR)).is_some_and(|before| !before.ends_with(is_identifier))
}

/// Returns what is inside the brackets with which `text` begins, and what follows them.
fn split_brackets(text: &str) -> Option<(&str, &str)> {
    let (mut depth, mut previous) = (0, 0);
    let closing = text.bytes().position(|byte| {
        match (std::mem::replace(&mut previous, byte), byte) {
            (b'-', b'>') => {}
            (_, b'<' | b'[') => depth += 1,
            (_, b'>' | b']') => depth -= 1,
            _ => {}
        }
        depth == 0
    })?;
    Some((text.get(1..closing)?, text.get(closing + 1..)?))
}
