//! Rewrites a mangled C++ name in the part of the Itanium grammar that cpp_demangle knows.
//!
//! The name is copied piece by piece, without what a reader of profiles does not need: constraints,
//! declarations of template parameters, modules and return types. A back reference may point into
//! such a piece, so each one is written out in full. That also keeps the library from printing
//! `A::B const&` as `A const::B&`, as it does where `A` is a back reference.

use std::io::Write;
use std::ops::Range;

/// A type or an expression may be nested this deep. A name that goes deeper stays mangled.
const MAX_DEPTH: usize = 256;
/// Back references can double a name's length with each use. This many bytes are copied at most.
const MAX_COPIED_BYTES: usize = 4 << 20;
/// This is an identifier, so it can stand for any type, argument or expression.
const ELLIPSIS: &[u8] = b"3...";

/// How much of a name to keep.
#[derive(Clone, Copy)]
pub(super) struct Detail {
    pub has_parameters: bool,
    /// A type or a template argument that is longer than this becomes an ellipsis.
    max_piece: usize,
}

impl Detail {
    pub const fn whole(max_piece: usize) -> Self {
        Self {
            has_parameters: true,
            max_piece,
        }
    }

    pub const fn name(max_piece: usize) -> Self {
        Self {
            has_parameters: false,
            max_piece,
        }
    }
}

/// Returns the simpler name without its suffixes, or `None` if `name` breaks the grammar.
pub(super) fn simplify(name: &str, detail: Detail) -> Option<Vec<u8>> {
    let mut rewriter = Rewriter {
        rest: name.as_bytes().strip_prefix(b"_Z")?,
        out: b"_Z".to_vec(),
        substitutions: Vec::new(),
        max_piece: detail.max_piece,
        depth: 0,
        bytes_left: MAX_COPIED_BYTES,
        in_conversion: false,
    };
    rewriter.encoding(detail.has_parameters)?;
    (!detail.has_parameters || matches!(rewriter.rest, [] | [b'.', ..])).then_some(rewriter.out)
}

/// Undoes the escapes through which [`simplify`] passes letters outside ASCII, and quotes.
pub(super) fn unescape(demangled: &str) -> String {
    let mut pieces = demangled.split("$u");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let escape = piece.split_once('$').and_then(|(hex, rest)| {
            Some((char::from_u32(u32::from_str_radix(hex, 16).ok()?)?, rest))
        });
        text += &escape.map_or_else(|| format!("$u{piece}"), |(it, rest)| format!("{it}{rest}"));
    }
    text
}

/// What a back reference stands for. The text of a module's name is empty.
#[derive(Clone, Default)]
struct Substitution {
    text: Vec<u8>,
    /// The part of the text that stands for it at the start of a nested name.
    prefix: Range<usize>,
}

/// A name that has just been written.
struct Name {
    components: Range<usize>,
    has_return_type: bool,
}

/// Its methods are named after the productions of the grammar. Each reads one and writes it.
struct Rewriter<'a> {
    rest: &'a [u8],
    out: Vec<u8>,
    substitutions: Vec<Substitution>,
    max_piece: usize,
    depth: usize,
    bytes_left: usize,
    /// In `operator T<U>`, the arguments are those of the operator and not of `T`.
    in_conversion: bool,
}

impl<'a> Rewriter<'a> {
    fn encoding(&mut self, has_parameters: bool) -> Option<()> {
        match self.rest {
            [b'T', b'V' | b'T' | b'I' | b'S', ..] => return self.copy(2).and_then(|()| self.ty()),
            [b'T', b'H' | b'W', ..] | [b'G', b'V', ..] => self.copy(2)?,
            [b'G', b'T', ..] => self.copy(3)?,
            [b'G', b'I', ..] => return self.module_initializer(),
            [b'T', ..] => {
                self.copy(1)?;
                for _ in 0..1 + usize::from(self.keep("c")) {
                    let numbers = if self.peek("v") { 2 } else { 1 };
                    (0..numbers).try_for_each(|_| self.copy_through(b'_'))?;
                }
            }
            _ => {}
        }
        let name = self.name()?;
        let is_at_end = |it: &Self| matches!(it.rest, [] | [b'E' | b'Q' | b'.', ..]);
        if !has_parameters {
            // The library prints a constructor only as a function.
            self.out.extend(b"vv");
        }
        if !has_parameters || is_at_end(self) {
            return Some(());
        }
        if self.skip("Ua9enable_if") {
            self.omit(Self::template_args)?;
        }
        if name.has_return_type {
            self.omit(Self::ty)?;
            self.out.push(b'v');
        }
        while !is_at_end(self) {
            self.ty()?;
        }
        self.requires_clause()
    }

    fn module_initializer(&mut self) -> Option<()> {
        self.skip("GI");
        self.out.push(b'N');
        while self.skip("WP") || self.skip("W") {
            self.source_name()?;
        }
        self.out.extend(b"18module_initializerE");
        Some(())
    }

    /// Writes every name that is not local as a nested name, where any component may stand.
    fn name(&mut self) -> Option<Name> {
        if self.keep("Z") {
            return self.nest(Self::local_name);
        }
        let is_nested = self.skip("N");
        self.out.push(b'N');
        if is_nested {
            self.copy_while(|it| b"rVKROH".contains(&it));
        }
        let (start, mut is_special) = (self.out.len(), false);
        let is_template = loop {
            let (mut is_new, mut is_whole) = (true, true);
            let is_arguments = self.peek("I");
            match self.rest {
                [b'I', ..] => self.template_args()?,
                [b'T', ..] => self.template_param()?,
                [b'D', b't' | b'T', ..] => self.copy(2).and_then(|()| self.expressions())?,
                [b'S', ..] => {
                    let Substitution { text, prefix } = self.substitution()?;
                    self.out.extend(&text[prefix]);
                    (is_new, is_whole) = (false, !text.is_empty() && text != b"St");
                }
                _ => is_special = self.unqualified_name()?,
            }
            let is_last = match is_nested {
                true => self.skip("E"),
                false => is_whole && (is_arguments || !self.peek("I")),
            };
            if is_last {
                break is_arguments;
            }
            if is_new {
                self.remember_prefix(start)?;
            }
            // This marks a variable whose initializer holds a lambda.
            self.skip("M");
        };
        let components = start..self.out.len();
        self.out.push(b'E');
        Some(Name {
            components,
            has_return_type: is_template && !is_special,
        })
    }

    fn local_name(&mut self) -> Option<Name> {
        self.encoding(true)?;
        self.keep("E").then_some(())?;
        if self.peek("d") && matches!(self.rest.get(1), Some(b'0'..=b'9' | b'_')) {
            self.copy_through(b'_')?;
        }
        let name = self.name()?;
        match self.rest {
            [b'_', b'0'..=b'9', ..] => self.copy(2)?,
            [b'_', b'_', ..] => self.copy(2).and_then(|()| self.copy_through(b'_'))?,
            _ => {}
        }
        Some(name)
    }

    /// Returns whether it is a constructor, a destructor or a conversion.
    fn unqualified_name(&mut self) -> Option<bool> {
        while self.skip("WP") || self.skip("W") {
            self.omit(Self::source_name)?;
            self.substitutions.push(Substitution::default());
        }
        // These mark a constrained friend, and internal linkage.
        self.skip("F");
        self.skip("L");
        let is_special = matches!(self.rest, [b'C' | b'D', ..] | [b'c', b'v', ..]);
        match self.rest {
            [b'0'..=b'9', ..] => self.source_name()?,
            [b'C', b'I', _, rest @ ..] => {
                self.rest = rest;
                self.out.extend(b"C1");
                self.omit(Self::ty)?;
            }
            [b'C' | b'D', b'0'..=b'5', ..] => self.copy(2)?,
            [b'U', b't', ..] => self.copy_through(b'_')?,
            [b'U', b'l', ..] => self.closure_type_name()?,
            _ => self.operator_name()?,
        }
        while self.keep("B") {
            self.source_name()?;
        }
        Some(is_special)
    }

    fn closure_type_name(&mut self) -> Option<()> {
        self.copy(2)?;
        self.template_param_decls()?;
        self.until_end(|it| it.ty().and_then(|()| it.requires_clause()))?;
        self.copy_through(b'_')
    }

    fn operator_name(&mut self) -> Option<()> {
        match self.rest {
            [b'c', b'v', ..] => {
                self.copy(2)?;
                self.in_conversion = true;
                self.ty()?;
                self.in_conversion = false;
                Some(())
            }
            // The library takes the suffix of a literal operator for a scope.
            [b'l', b'i', rest @ ..] => {
                self.rest = rest;
                self.source_name_after("operator\"\"")
            }
            [b'v', b'0'..=b'9', ..] => self.copy(2).and_then(|()| self.source_name()),
            [b'a'..=b'z', ..] => self.copy(2),
            _ => None,
        }
    }

    fn source_name(&mut self) -> Option<()> {
        self.source_name_after("")
    }

    fn source_name_after(&mut self, text: &str) -> Option<()> {
        let length = str::from_utf8(self.read_while(|it| it.is_ascii_digit())).ok()?;
        let identifier = str::from_utf8(self.read(length.parse().ok()?)?).ok()?;
        let mut escaped = String::with_capacity(identifier.len());
        for character in text.chars().chain(identifier.chars()) {
            match character.is_ascii_alphanumeric() || matches!(character, '_' | '$' | '.') {
                true => escaped.push(character),
                false => escaped += &format!("$u{:x}$", u32::from(character)),
            }
        }
        write!(self.out, "{}{escaped}", escaped.len()).ok()
    }

    fn template_args(&mut self) -> Option<()> {
        self.keep("I").then_some(())?;
        self.until_end(|it| it.template_arg().and_then(|()| it.requires_clause()))
    }

    fn optional_template_args(&mut self) -> Option<()> {
        match self.peek("I") {
            true => self.template_args(),
            false => Some(()),
        }
    }

    fn template_arg(&mut self) -> Option<()> {
        self.template_param_decls()?;
        self.piece(|it| match it.rest {
            [b'X', ..] => it.copy(1).and_then(|()| it.expressions()),
            [b'J' | b'I', ..] => it.copy(1).and_then(|()| it.until_end(Self::template_arg)),
            [b'L', ..] => it.expression(),
            _ => it.ty(),
        })
    }

    /// Omits any declarations of template parameters, and the requires clause after them.
    fn template_param_decls(&mut self) -> Option<()> {
        while let [b'T', kind @ (b'y' | b'k' | b'n' | b't' | b'p'), rest @ ..] = self.rest {
            self.rest = rest;
            match kind {
                b'k' => _ = self.omit(Self::name)?,
                b'n' => self.omit(Self::ty)?,
                b't' => {
                    self.nest(Self::template_param_decls)?;
                    self.skip("E").then_some(())?;
                }
                _ => {}
            }
        }
        self.requires_clause()
    }

    fn requires_clause(&mut self) -> Option<()> {
        match self.skip("Q") {
            true => self.omit(Self::expression),
            false => Some(()),
        }
    }

    /// Leaves out the level of the template that the parameter belongs to.
    fn template_param(&mut self) -> Option<()> {
        self.copy(1)?;
        if self.peek("L") {
            self.omit(|it| it.copy_through(b'_'))?;
        }
        self.copy_through(b'_')
    }

    fn ty(&mut self) -> Option<()> {
        self.piece(|it| {
            let (start, rest) = (it.out.len(), it.rest);
            match rest {
                [b'D', b'k' | b'K', rest @ ..] => {
                    it.rest = rest;
                    it.out.extend(b"Da");
                    it.omit(Self::name).map(drop)
                }
                [b'D', b'F', ..] => {
                    it.copy(2)?;
                    it.copy_while(|it| it.is_ascii_digit());
                    it.copy(1)
                }
                [b'D', kind, ..] if b"acdefhinsu".contains(kind) => it.copy(2),
                [kind @ b'a'..=b'z', ..] if !b"ru".contains(kind) => it.copy(1),
                [b'S', ..] if !it.is_at_name() => {
                    let Substitution { text, .. } = it.substitution()?;
                    it.out.extend(text);
                    Some(())
                }
                [b'0'..=b'9' | b'N' | b'Z' | b'S' | b'W' | b'L', ..] | [b'U', b'l' | b't', ..] => {
                    let name = it.name()?;
                    it.remember(start, name.components)
                }
                _ => {
                    it.compound_type()?;
                    it.remember(start, start..it.out.len())
                }
            }
        })
    }

    /// Whether the substitution that comes next is only the start of a name.
    fn is_at_name(&mut self) -> bool {
        let rest = self.rest;
        let is_scope = (self.substitution()).is_some_and(|it| matches!(&*it.text, b"" | b"St"));
        let has_arguments = self.peek("I") && !self.in_conversion;
        self.rest = rest;
        is_scope || has_arguments
    }

    fn compound_type(&mut self) -> Option<()> {
        let start = self.out.len();
        self.copy_while(|it| b"rVK".contains(&it));
        match self.rest {
            [b'F', ..] | [b'D', b'o' | b'O' | b'w' | b'x', ..] => return self.function_type(),
            _ if self.out.len() > start => {}
            [b'P' | b'R' | b'O' | b'C' | b'G', ..] => self.copy(1)?,
            [b'D', b'p', ..] => self.copy(2)?,
            [b'D', b't' | b'T', ..] => return self.copy(2).and_then(|()| self.expressions()),
            [b'D', b'B' | b'U', ..] => return self.copy(2).and_then(|()| self.dimension()),
            [b'D', b'v', ..] => {
                self.copy(2)?;
                self.keep("_");
                self.dimension()?;
            }
            [b'A', ..] => self.copy(1).and_then(|()| self.dimension())?,
            [b'M', ..] => self.copy(1).and_then(|()| self.ty())?,
            [b'U', ..] => self.copy(1).and_then(|()| self.simple_id())?,
            [b'u', ..] => return self.copy(1).and_then(|()| self.simple_id()),
            [b'T', b's' | b'u' | b'e', ..] => return self.copy(2).and(self.name().map(drop)),
            [b'T', ..] => {
                self.template_param()?;
                if self.peek("I") && !self.in_conversion {
                    self.remember(start, start..self.out.len())?;
                    self.template_args()?;
                }
                return Some(());
            }
            _ => return None,
        }
        self.ty()
    }

    fn function_type(&mut self) -> Option<()> {
        if self.keep("DO") {
            self.expressions()?;
        } else if self.keep("Dw") {
            self.until_end(Self::ty)?;
        }
        self.keep("Do");
        self.keep("Dx");
        self.keep("F").then_some(())?;
        self.keep("Y");
        self.until_end(|it| match it.rest {
            [b'R' | b'O', b'E', ..] => it.copy(1),
            _ => it.ty(),
        })
    }

    fn dimension(&mut self) -> Option<()> {
        if !matches!(self.rest, [b'0'..=b'9' | b'_', ..]) {
            self.expression()?;
        }
        self.copy_through(b'_')
    }

    fn expressions(&mut self) -> Option<()> {
        self.until_end(Self::expression)
    }

    fn expression(&mut self) -> Option<()> {
        self.piece(|it| {
            it.keep("gs");
            match it.rest {
                [b'L', b'Z', ..] | [b'L', b'_', b'Z', ..] => {
                    it.copy_through(b'Z')?;
                    it.encoding(true)?;
                    it.copy_through(b'E')
                }
                [b'L', ..] => it.copy(1).and_then(|()| it.operands("t$")),
                [b'T', ..] => it.template_param(),
                [b'f', b'p', b'T', ..] => it.copy(3),
                [b'f', b'p', ..] | [b'f', b'L', b'0'..=b'9', ..] => it.copy_through(b'_'),
                [b's', b'r', ..] => it.copy(2).and_then(|()| it.scoped_name()),
                [b'0'..=b'9', ..] | [b'o' | b'd', b'n', ..] => it.base_unresolved_name(),
                [b'u', ..] => it.copy(1).and_then(|()| it.operands("nA")),
                [b'r', b'q' | b'Q', ..] => {
                    it.out.extend(ELLIPSIS);
                    it.omit(Self::requires_expression)
                }
                // Of a designated initializer, only the value is kept.
                [b'd', kind @ (b'i' | b'x' | b'X'), rest @ ..] => {
                    it.rest = rest;
                    it.omit(|it| it.operands(if *kind == b'X' { "ee" } else { "e" }))?;
                    it.expression()
                }
                _ => {
                    let operator = it.read(2)?;
                    it.out.extend(operator);
                    it.operands(operands_of(operator)?)
                }
            }
        })
    }

    /// Reads the operands that the letters of [`operands_of`] stand for.
    fn operands(&mut self, kinds: &str) -> Option<()> {
        kinds.bytes().try_for_each(|kind| match kind {
            b'e' => self.expression(),
            b't' => self.ty(),
            b'n' => self.source_name(),
            b'o' => self.copy(2),
            b'E' => self.expressions(),
            b'A' => self.until_end(Self::template_arg),
            b'$' => self.copy_through(b'E'),
            b'c' if self.keep("_") => self.expressions(),
            b'c' => self.expression(),
            b'i' if self.peek("pi") => self.copy(2),
            b'_' if self.peek("_") => self.copy(1),
            b'i' | b'_' => Some(()),
            _ => {
                while !self.keep("_") {
                    self.expression()?;
                }
                Some(())
            }
        })
    }

    fn requires_expression(&mut self) -> Option<()> {
        if self.read(2)? == b"rQ" {
            while !self.skip("_") {
                self.ty()?;
            }
        }
        self.until_end(|it| match it.read(1)? {
            b"T" => it.ty(),
            b"Q" => it.expression(),
            b"X" => {
                it.expression()?;
                it.skip("N");
                (!it.skip("R") || it.name().is_some()).then_some(())
            }
            _ => None,
        })
    }

    /// The ABI lists the scopes of such a name, and GCC writes them as one type.
    fn scoped_name(&mut self) -> Option<()> {
        let (rest, length, count) = (self.rest, self.out.len(), self.substitutions.len());
        let mut as_in_the_abi = || {
            if self.keep("N") {
                self.ty()?;
                matches!(self.out.get(length + 1), Some(b'T' | b'D')).then_some(())?;
            }
            self.until_end(Self::simple_id)?;
            self.base_unresolved_name()
        };
        as_in_the_abi().or_else(|| {
            self.rest = rest;
            self.out.truncate(length);
            self.substitutions.truncate(count);
            self.ty()?;
            self.base_unresolved_name()
        })
    }

    fn base_unresolved_name(&mut self) -> Option<()> {
        if self.keep("dn") && !matches!(self.rest, [b'0'..=b'9', ..]) {
            return self.ty();
        }
        if self.keep("on") {
            return (self.operator_name()).and_then(|()| self.optional_template_args());
        }
        self.simple_id()
    }

    fn simple_id(&mut self) -> Option<()> {
        (self.source_name()).and_then(|()| self.optional_template_args())
    }

    /// Reads a back reference or an abbreviation, and writes nothing.
    fn substitution(&mut self) -> Option<Substitution> {
        if let [b'S', b'a'..=b'z', ..] = self.rest {
            let text = self.read(2)?.to_vec();
            return Some(Substitution { text, prefix: 0..2 });
        }
        self.skip("S");
        let index = match str::from_utf8(self.read_while(|it| it != b'_')).ok()? {
            "" => 0,
            digits => usize::from_str_radix(digits, 36).ok()?.checked_add(1)?,
        };
        self.skip("_").then_some(())?;
        self.charge(self.substitutions.get(index)?.text.len())?;
        Some(self.substitutions[index].clone())
    }

    /// Makes a substitution of all that was written from `start` on.
    fn remember(&mut self, start: usize, prefix: Range<usize>) -> Option<()> {
        self.charge(self.out.len() - start)?;
        self.substitutions.push(Substitution {
            text: self.out[start..].to_vec(),
            prefix: prefix.start - start..prefix.end - start,
        });
        Some(())
    }

    /// Does the same for the first components of the nested name that is being written.
    fn remember_prefix(&mut self, start: usize) -> Option<()> {
        self.remember(start, start..self.out.len())?;
        let Substitution { text, prefix } = self.substitutions.last_mut()?;
        let is_parameter =
            text.iter().all(|it| b"T0123456789_".contains(it)) && text.starts_with(b"T");
        if !is_parameter {
            *text = [b"N", &text[..], b"E"].concat();
            *prefix = 1..prefix.end + 1;
        }
        Some(())
    }

    /// Reads a production that an ellipsis replaces if it is too long.
    fn piece(&mut self, production: impl FnOnce(&mut Self) -> Option<()>) -> Option<()> {
        let start = self.out.len();
        self.nest(production)?;
        if self.out.len() - start > self.max_piece {
            self.out.truncate(start);
            self.out.extend(ELLIPSIS);
        }
        Some(())
    }

    fn nest<T>(&mut self, production: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        (self.depth < MAX_DEPTH).then_some(())?;
        self.charge(1)?;
        self.depth += 1;
        let result = production(self);
        self.depth -= 1;
        result
    }

    /// Reads a production only for its substitutions.
    fn omit<T>(&mut self, production: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let length = self.out.len();
        let result = self.nest(production)?;
        self.out.truncate(length);
        Some(result)
    }

    fn until_end(&mut self, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        while !self.keep("E") {
            item(self)?;
        }
        Some(())
    }

    fn charge(&mut self, bytes: usize) -> Option<()> {
        self.bytes_left = self.bytes_left.saturating_sub(bytes);
        (self.bytes_left > 0).then_some(())
    }

    fn peek(&self, text: &str) -> bool {
        self.rest.starts_with(text.as_bytes())
    }

    fn skip(&mut self, text: &str) -> bool {
        self.peek(text) && self.read(text.len()).is_some()
    }

    fn keep(&mut self, text: &str) -> bool {
        self.peek(text) && self.copy(text.len()).is_some()
    }

    fn read(&mut self, length: usize) -> Option<&'a [u8]> {
        self.charge(length)?;
        self.rest.split_off(..length)
    }

    fn read_while(&mut self, wanted: impl Fn(u8) -> bool) -> &'a [u8] {
        let length = self.rest.iter().take_while(|it| wanted(**it)).count();
        self.read(length).unwrap_or_default()
    }

    fn copy(&mut self, length: usize) -> Option<()> {
        let text = self.read(length)?;
        self.out.extend(text);
        Some(())
    }

    fn copy_while(&mut self, wanted: impl Fn(u8) -> bool) {
        let text = self.read_while(wanted);
        self.out.extend(text);
    }

    fn copy_through(&mut self, last: u8) -> Option<()> {
        self.copy_while(|it| it != last);
        self.copy(1)
    }
}

/// Returns a letter for each operand: `e` an expression, `t` a type, `n` an identifier, `o` an
/// operator, `E` expressions and `A` template arguments up to an `E`, `$` any text up to an `E`,
/// `c` what is converted, `p` the placement and `i` the mark of a `new`, and `_` that of a prefix.
fn operands_of(operator: &[u8]) -> Option<&'static str> {
    Some(match operator {
        b"tr" => "",
        b"ps" | b"ng" | b"ad" | b"de" | b"co" | b"nt" | b"aw" | b"dl" | b"da" => "e",
        b"sz" | b"az" | b"te" | b"nx" | b"tw" | b"sp" | b"sZ" => "e",
        b"pp" | b"mm" => "_e",
        b"qu" => "eee",
        b"st" | b"at" | b"ti" => "t",
        b"dc" | b"sc" | b"cc" | b"rc" => "te",
        b"cv" => "tc",
        b"cl" | b"cp" | b"il" => "E",
        b"tl" => "tE",
        b"nw" | b"na" => "ptiE",
        b"so" | b"mc" => "te$",
        b"sP" => "A",
        b"fl" | b"fr" => "oe",
        b"fL" | b"fR" => "oee",
        [b'a'..=b'z', _] => "ee",
        _ => return None,
    })
}
