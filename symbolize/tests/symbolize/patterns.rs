//! Finding functions by name.

use tracyd_symbolize::{Pattern, Symbols};

use crate::build::Binary;
use crate::probes::sites_library;

fn found(symbols: &mut Symbols, pattern: &str) -> Vec<String> {
    let functions = symbols.find_functions(&[Pattern::new(pattern)], 100);
    let mut names: Vec<_> = functions.into_iter().map(|it| it.name).collect();
    names.sort();
    names
}

#[test]
fn a_pattern_matches_each_spelling_of_a_name() {
    for (name, patterns) in [
        (
            "a::W::step(double) const &",
            &["a::W::step", "a::*", "*step", "a::W::st?p", "*(double)*"][..],
        ),
        ("ns::f<std::vector<int> >(int)", &["ns::f", "ns::f<*>"]),
        ("ns::name[abi:cxx11]()", &["ns::name"]),
        ("(anonymous namespace)::f(int)", &["f"]),
        ("A<int>::operator()(void (*)(int))", &["A::operator()"]),
        ("A<int>::operator<< <char>(char)", &["A::operator<<"]),
        ("A<int>::operator[](int)", &["A::operator[]"]),
        (
            "<a::W<u8> as b::T>::step",
            &["a::*", "a::W::step", "<* as b::T>::*"],
        ),
        ("<a::W>::step::<fn() -> u8>", &["a::W::step"]),
        ("b::<impl b::T for a::W>::step", &["a::W::step", "b::*"]),
        ("f.constprop.0.isra.0", &["f"]),
        (
            "main.(*List[go.shape.int_0]).Push",
            &["main.(*List).Push", "main.*"],
        ),
    ] {
        for pattern in patterns.iter().chain([&name]) {
            assert!(Pattern::new(pattern).matches(name), "{pattern} and {name}");
        }
    }
    for (name, pattern) in [
        ("other(physics::World&)", "physics::*"),
        ("other(physics::step)", "*step*"),
        ("a::step(int)", "step"),
        ("a::step(int)", "a::step(double)"),
        ("main.init.0", "main.init"),
        ("main.(*OtherServer).handle", "main.(*Server).handle"),
    ] {
        assert!(!Pattern::new(pattern).matches(name), "{pattern} and {name}");
    }
}

#[test]
fn cpp_functions_are_found_by_their_source_names() {
    let mut symbols = Symbols::new(&Binary::build("g++ -O2 -g", "calls.cpp").image());
    let steps = symbols.find_functions(&["*step", "x", "*(double)"].map(Pattern::new), 9);
    let mut steps: Vec<_> = (steps
        .iter()
        .map(|it| (it.qualified_name(), &it.patterns[..])))
    .collect();
    steps.sort();
    let step = "physics::World::step";
    assert_eq!(steps, [(step, &[0][..]), (step, &[0, 2])]);
    for (pattern, count) in [
        ("physics::*", 7),
        ("physics::scale", 2),
        ("physics::World::name", 1),
        ("t_c*", 2),
    ] {
        assert_eq!(found(&mut symbols, pattern).len(), count, "{pattern}");
    }
    assert_eq!(symbols.find_functions(&[Pattern::new("*")], 3).len(), 4);
}

#[test]
fn every_function_is_found_by_its_own_name() {
    for (command, source) in [
        ("g++ -O0", "calls.cpp"),
        ("rustc -Cstrip=debuginfo", "calls.rs"),
    ] {
        let mut symbols = Symbols::new(&Binary::build(command, source).image());
        let all = symbols.find_functions(&[Pattern::new("*")], 2000);
        assert!(all.len() > 30);
        let patterns: Vec<_> = all.iter().map(|it| Pattern::new(&it.name)).collect();
        let again = symbols.find_functions(&patterns, 2000);
        for (index, function) in all.iter().enumerate() {
            assert!(again[index].patterns.contains(&index), "{}", function.name);
        }
    }
}

#[test]
fn rust_methods_are_found_under_their_type() {
    for version in ["", "-Csymbol-mangling-version=v0"] {
        let binary = Binary::build(&format!("rustc -O -Cprefer-dynamic {version}"), "calls.rs");
        let mut symbols = Symbols::new(&binary.image());
        for (pattern, count) in [
            ("calls::physics::*", 2),
            ("calls::physics::World::step", 1),
            ("*::World::scale", 1),
        ] {
            assert_eq!(
                found(&mut symbols, pattern).len(),
                count,
                "{pattern} {version}"
            );
        }
    }
}

#[test]
fn go_functions_are_found_once_with_or_without_symbols() {
    for flags in ["", "-ldflags=-s"] {
        let mut symbols =
            Symbols::new(&Binary::build(&format!("go build {flags}"), "calls.go").image());
        // Assembly calls `newproc` through a wrapper of the same name.
        for name in ["main.(*Server).handle", "main.cold", "runtime.newproc"] {
            assert_eq!(found(&mut symbols, name), [name]);
        }
    }
}

#[test]
fn aliases_and_clones_match() {
    let mut symbols = Symbols::new(&sites_library("").image());
    assert_eq!(found(&mut symbols, "split_alias"), ["split_alias"]);
    assert_eq!(found(&mut symbols, "split"), ["split", "split.part.0"]);
    assert_eq!(found(&mut symbols, "split*"), ["split", "split.part.0"]);
}

#[test]
fn a_slip_gets_the_nearest_names() {
    let mut symbols = Symbols::new(&Binary::build("g++ -O2", "calls.cpp").image());
    for text in [
        "physics::World::setp",
        "step",
        "Physics::world::step(double)",
        "World::step*",
    ] {
        assert_eq!(
            symbols.near_names(text, 3)[0].1,
            "physics::World::step",
            "{text}"
        );
    }
    assert_eq!(symbols.near_names("phisics::*", 2).len(), 2);
    assert_eq!(symbols.near_names("unrelated", 3), []);
    let mut symbols = Symbols::new(&sites_library("").image());
    for text in ["usdt:shop:order", "order_start"] {
        assert_eq!(
            symbols.near_names(text, 3)[0].1,
            "usdt:shop:order__start,order__done"
        );
    }
}

#[test]
fn inlined_functions_are_counted_even_without_code_of_their_own() {
    let patterns = ["t_throws", "physics::*"].map(Pattern::new);
    for command in [
        "g++ -g",
        "clang++ -g",
        "g++ -g -flto",
        "g++ -g -gsplit-dwarf",
    ] {
        let inlined = Binary::build(command, "calls.cpp")
            .symbols()
            .inlined_functions(&patterns);
        assert_eq!(inlined, [(1, "physics::nudge".to_owned(), 2)], "{command}");
    }
}
