//! Matches the names of functions against what the user typed.

use memchr::memmem;

use super::names::{self, is_identifier};

/// The words that a demangler writes although the mangled name does not spell them.
const UNSPELLED_WORDS: &str = "std allocator basic_string basic_istream basic_ostream \
    basic_iostream char_traits operator new delete co_await const volatile restrict noexcept \
    anonymous namespace lambda unnamed type auto decltype nullptr sizeof void bool signed unsigned \
    short int long float double char wchar_t char8_t char16_t char32_t __int128 __float128 ull \
    true false abi virtual override thunk offset TLS init wrapper function for transaction clone \
    closure shim vtable reify as dyn mut fn unsafe extern str isize usize i8 i16 i32 i64 i128 u8 \
    u16 u32 u64 u128 f32 f64";

/// A function's name, in which `*` stands for any text and `?` for any one character.
///
/// It is tried against the name without C++ parameters, with and without template arguments, and
/// against `Type::method` for a Rust method. Parameters count only if the pattern has parentheses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    text: String,
    tokens: Vec<Token>,
    /// The mangled name of every match holds all of these.
    words: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Token {
    Literal(char),
    AnyCharacter,
    AnyText,
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        // The star in Go's `main.(*Server).handle` is no wildcard.
        let is_receiver =
            |at: usize| text[..at].ends_with(".(") && text[at + 1..].starts_with(is_identifier);
        let tokens = text.char_indices().map(|(at, character)| match character {
            '*' if !is_receiver(at) => Token::AnyText,
            '?' => Token::AnyCharacter,
            _ => Token::Literal(character),
        });
        let words = (text.split(|it| !is_identifier(it))).filter(|word| {
            !UNSPELLED_WORDS.contains(word) && !word.starts_with(|it: char| it.is_ascii_digit())
        });
        Self {
            text: text.to_owned(),
            tokens: tokens.collect(),
            words: words.map(str::to_owned).collect(),
        }
    }

    /// Returns whether it matches a demangled name.
    pub fn matches(&self, name: &str) -> bool {
        let qualified = names::qualified(name);
        let has_parameters = name[qualified.len()..].starts_with('(');
        let matches_path =
            |path: &str| self.matches_all(path) || self.matches_all(&names::bare(path));
        (self.text.contains('(') || !has_parameters) && self.matches_all(name)
            || matches_path(qualified)
            || names::method_path(qualified).is_some_and(|it| matches_path(&it))
    }

    /// Returns whether it is just this name.
    pub(super) fn is(&self, name: &str) -> bool {
        self.text == name
    }

    /// Rules out most names without demangling them.
    pub(super) fn may_match(&self, mangled: &[u8]) -> bool {
        (self.words.iter()).all(|word| memmem::find(mangled, word.as_bytes()).is_some())
    }

    fn matches_all(&self, text: &str) -> bool {
        let (mut tokens, mut rest) = (self.tokens.iter(), text.chars());
        // After a mismatch, only the last `*` has to take one more character.
        let mut retry = None;
        loop {
            let token = tokens.next();
            if token == Some(&Token::AnyText) {
                retry = Some((tokens.clone(), rest.clone()));
                continue;
            }
            match (token, rest.next()) {
                (None, None) => return true,
                (Some(Token::AnyCharacter), Some(_)) => {}
                (Some(Token::Literal(wanted)), Some(found)) if *wanted == found => {}
                _ => {
                    let Some((after_star, taken)) = &mut retry else {
                        return false;
                    };
                    if taken.next().is_none() {
                        return false;
                    }
                    (tokens, rest) = (after_star.clone(), taken.clone());
                }
            }
        }
    }
}
