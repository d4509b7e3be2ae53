//! Stacks written as arrays of words, over the code of `frames.s`.

use tracyd_symbolize::{
    AddressSpace, End, FileOffset, Frame, MAX_FRAMES, Mapping, Memory, ProcessAddress,
    RegisterWords, Registers, Unwinder,
};

use crate::build::{Binary, bare_mapping, load};

const BASE: u64 = 0x5000_0000;
const JIT: u64 = 0x6000_0000;
const UNREADABLE: u64 = 0x6100_0000;
pub const STACK: u64 = 0x7000_0000;
pub const RBX: usize = 3;
const RSI: usize = 4;
const RDI: usize = 5;
const RBP: usize = 6;
const RSP: usize = 7;
const R8: usize = 8;
const R10: usize = 10;

pub struct Words<'a>(pub &'a [u64]);

impl Memory for Words<'_> {
    fn read_u64(&self, address: ProcessAddress) -> Option<u64> {
        self.0
            .get(address.0.checked_sub(STACK)? as usize / 8)
            .copied()
    }
}

pub fn registers_at(ip: u64, others: &[(usize, u64)]) -> Registers {
    let mut words = RegisterWords::default();
    for &(register, value) in [(RSP, STACK), (16, ip)].iter().chain(others) {
        words[register] = value;
    }
    Registers::new(words)
}

pub fn frames_library() -> Binary {
    Binary::build(
        "gcc -shared -nostdlib -Wl,-e,root,--build-id=0x01020304",
        "frames.s",
    )
}

pub struct Fixture {
    binary: Binary,
    space: AddressSpace<char>,
}

impl Fixture {
    fn new() -> Self {
        Self::of(frames_library())
    }

    pub fn of(binary: Binary) -> Self {
        let mut space = AddressSpace::new();
        load(&mut space, &binary.image(), BASE, 'e');
        space.map(Mapping {
            file_offset: FileOffset(JIT - BASE),
            ..bare_mapping(JIT, JIT + 0x1000, 'j')
        });
        let unreadable = bare_mapping(UNREADABLE, UNREADABLE + 0x1000, 'u');
        space.map(Mapping {
            file_offset: FileOffset(UNREADABLE - BASE),
            anonymous: false,
            ..unreadable
        });
        Self { binary, space }
    }

    pub fn at(&self, label: &str) -> u64 {
        BASE + self.binary.symbol(label).0
    }

    fn frames(&self, ip: u64, others: &[(usize, u64)], stack: &[u64]) -> (Vec<Frame<char>>, End) {
        let (registers, mut frames) = (registers_at(ip, others), Vec::new());
        let end = Unwinder::new().unwind(&self.space, registers, &Words(stack), &mut frames);
        (frames, end)
    }

    /// The address of each frame.
    pub fn unwind(&self, ip: u64, others: &[(usize, u64)], stack: &[u64]) -> (Vec<u64>, End) {
        let (frames, end) = self.frames(ip, others, stack);
        (
            frames.iter().map(|frame| BASE + frame.offset.0).collect(),
            end,
        )
    }
}

#[test]
fn a_frame_may_be_based_on_any_register() {
    let it = Fixture::new();
    let (leaf, root) = (it.at("plain_return"), it.at("root_return"));
    let middle = it.at("based_on_rbx_return");
    let stack = [STACK + 32, middle, 0, 0, root];
    assert_eq!(
        it.unwind(leaf, &[(RBX, 1)], &stack),
        (vec![leaf, middle - 1, root - 1], End::Complete)
    );

    let leaf = it.at("based_on_r10");
    assert_eq!(
        it.unwind(leaf, &[(R10, STACK + 16)], &[0, root]),
        (vec![leaf, root - 1], End::Complete)
    );

    let leaf = it.at("returns_through_rdi");
    assert_eq!(
        it.unwind(leaf, &[(RDI, root)], &[]),
        (vec![leaf, root - 1], End::Complete)
    );
}

#[test]
fn the_first_instruction_of_a_program_has_no_caller() {
    let it = Fixture::new();
    assert_eq!(
        it.unwind(it.at("root"), &[], &[1]),
        (vec![it.at("root")], End::Complete)
    );
}

#[test]
fn a_scratch_register_serves_a_caller_only_if_it_leads_to_a_return_address() {
    let it = Fixture::new();
    let (leaf, middle) = (it.at("plain"), it.at("based_on_r10_return"));
    let root = it.at("root_return");
    let stack = [middle, root, leaf];
    assert_eq!(
        it.unwind(leaf, &[(R10, STACK + 16)], &stack),
        (vec![leaf, middle - 1, root - 1], End::Complete)
    );
    for changed in [0, STACK + 24, u64::MAX / 2] {
        assert_eq!(
            it.unwind(leaf, &[(R10, changed)], &stack),
            (vec![leaf, middle - 1], End::NoRule)
        );
    }
}

#[test]
fn a_fibers_stack_ends_at_what_its_library_has_put_there() {
    let it = Fixture::new();
    let leaf = it.at("plain");
    for end in ["ends_fiber", "ends_fiber_without_table"].map(|label| it.at(label)) {
        for above in [&[][..], &[0], &[0x1234, 0x5678]] {
            let stack = [&[end], above].concat();
            assert_eq!(
                it.unwind(leaf, &[], &stack),
                (vec![leaf, end], End::Complete)
            );
        }
    }
    for start in [
        "starts_fiber_return",
        "starts_fiber_without_table_return",
        "links_to_parent_return",
    ] {
        let start = it.at(start);
        assert_eq!(
            it.unwind(leaf, &[], &[start, 0x1234, 0x5678]),
            (vec![leaf, start - 1], End::Complete)
        );
    }
    assert_eq!(
        it.unwind(leaf, &[], &[0xdead_dead_dead_dead]),
        (vec![leaf], End::ZeroReturn)
    );
}

#[test]
fn a_switch_of_fibers_has_the_callers_of_the_stack_that_it_is_on() {
    let it = Fixture::new();
    let root = it.at("root_return");
    for other_stack in [STACK - 0x10_0000, STACK + 0x10_0000] {
        for (label, sp) in [("saved", 0), ("leaving", 0), ("arrived", 0), ("popped", 16)] {
            let leaf = it.at(&format!("switches_fibers_{label}"));
            let registers = [(RSI, other_stack), (RSP, STACK + sp), (R8, root)];
            assert_eq!(
                it.unwind(leaf, &registers, &[0, root, it.at("plain_return")]),
                (vec![leaf, root - 1], End::Complete),
                "{label}"
            );
        }
    }
}

#[test]
fn a_damaged_return_address_is_no_fibers_root() {
    let it = Fixture::new();
    let stack = [it.at("plain_return") + 1, 0, 0x1234];
    assert_eq!(it.unwind(it.at("plain"), &[], &stack).1, End::NoMapping);
}

#[test]
fn a_cut_stack_says_why() {
    let it = Fixture::new();
    let root = it.at("root_return");
    for (leaf, stack, end) in [
        (it.at("plain"), &[][..], End::StackMissing),
        (it.at("plain"), &[0x1234], End::NoMapping),
        (it.at("stands_still"), &[root], End::NoProgress),
        (it.at("endless_expression"), &[root], End::BadTable),
        (
            it.at("spins_without_table"),
            &[it.at("plain_return"), 0, root],
            End::NoRule,
        ),
        (UNREADABLE, &[0, root], End::NoRule),
    ] {
        let frame_pointer = if leaf == UNREADABLE { STACK } else { 0 };
        assert_eq!(
            it.unwind(leaf, &[(RBP, frame_pointer)], stack),
            (vec![leaf], end)
        );
    }
}

#[test]
fn depth_is_limited() {
    let it = Fixture::new();
    let (recursion, root) = (it.at("plain_return"), it.at("root_return"));
    for (depth, end) in [
        (MAX_FRAMES, End::Complete),
        (MAX_FRAMES + 1, End::DepthLimit),
    ] {
        let mut stack = [0, recursion].repeat(depth - 2);
        stack.extend([0, root]);
        let (frames, found) = it.unwind(recursion, &[], &stack);
        assert_eq!((frames.len(), found), (MAX_FRAMES, end));
    }
}

#[test]
fn a_return_address_of_zero_is_told_from_an_entry_point() {
    let it = Fixture::new();
    assert_eq!(
        it.unwind(it.at("plain"), &[], &[0]),
        (vec![it.at("plain")], End::ZeroReturn)
    );
}

#[test]
fn a_leaf_in_no_mapping_needs_a_return_address() {
    let it = Fixture::new();
    let root = it.at("root_return");
    assert_eq!(it.unwind(0, &[], &[root]), (vec![root - 1], End::Complete));
    assert_eq!(
        it.unwind(0, &[], &[it.at("plain")]),
        (vec![], End::NoMapping)
    );
}

#[test]
fn frame_pointers_cross_generated_code_and_are_marked() {
    let it = Fixture::new();
    let root = it.at("root_return");
    let stack = [JIT + 9, 0, STACK + 32, JIT + 5, 0, root];
    let (frames, end) = it.frames(it.at("plain"), &[(RBP, STACK + 16)], &stack);
    let found: Vec<_> = frames
        .iter()
        .map(|it| (it.module, it.by_frame_pointer))
        .collect();
    assert_eq!(
        found,
        [('e', false), ('j', false), ('j', true), ('e', true)]
    );
    assert_eq!(end, End::Complete);

    let not_after_a_call = [0, it.at("plain")];
    assert_eq!(
        it.unwind(JIT, &[(RBP, STACK)], &not_after_a_call),
        (vec![JIT], End::NoRule)
    );
    let circle = [STACK, JIT + 5];
    assert_eq!(
        it.unwind(JIT, &[(RBP, STACK)], &circle),
        (vec![JIT, JIT + 4], End::NoRule)
    );
}

#[test]
fn a_trampoline_without_a_frame_pointer_is_crossed_and_marked() {
    let it = Fixture::new();
    let (frames, end) = it.frames(it.at("plain"), &[], &[JIT + 6, 0, it.at("root_return")]);
    let marks: Vec<_> = frames.iter().map(|it| it.by_frame_pointer).collect();
    assert_eq!((marks, end), (vec![false, false, true], End::Complete));
}

#[test]
fn a_frame_pointer_never_skips_a_caller() {
    let it = Fixture::new();
    let (leaf, root) = (it.at("spins_without_table"), it.at("root_return"));
    let frame_pointer = [(RBP, STACK + 8)];
    assert_eq!(
        it.unwind(leaf, &frame_pointer, &[7, 0, root]),
        (vec![leaf, root - 1], End::Complete)
    );
    let stack = [it.at("plain_return"), 0, root];
    assert_eq!(
        it.unwind(leaf, &frame_pointer, &stack),
        (vec![leaf], End::NoRule)
    );
}

#[test]
fn a_function_that_never_returns_is_read_from_its_start() {
    let it = Fixture::new();
    let (leaf, caller) = (it.at("plain"), it.at("aborts_without_table_return"));
    let (stale, root) = (it.at("plain_return"), it.at("root_return"));
    assert_eq!(
        it.unwind(leaf, &[], &[caller, stale, 0, 0, root]),
        (vec![leaf, caller - 1, root - 1], End::Complete)
    );
}

#[test]
fn a_stale_return_address_is_not_taken_past_a_call_that_never_returns() {
    let it = Fixture::of(frames_library().edit("objcopy --strip-symbol=aborts_without_table"));
    let (leaf, caller) = (it.at("plain_return"), it.at("aborts_without_table_return"));
    let stack = [0, caller, it.at("plain_return"), 0, it.at("root_return")];
    assert_eq!(
        it.unwind(leaf, &[], &stack),
        (vec![leaf, caller - 1], End::NoRule)
    );
}

#[test]
fn images_with_one_build_id_keep_their_own_rules() {
    let first = frames_library();
    let second = frames_library().edit("objcopy -R .eh_frame -R .eh_frame_hdr");
    let mut unwinder = Unwinder::new();
    for (binary, end) in [(first, End::NoProgress), (second, End::NoRule)] {
        let (image, mut space) = (binary.image(), AddressSpace::new());
        assert_eq!(image.build_id(), Some(&[1, 2, 3, 4][..]));
        load(&mut space, &image, BASE, 'e');
        let registers = registers_at(BASE + binary.symbol("stands_still").0, &[]);
        assert_eq!(
            unwinder.unwind(&space, registers, &Words(&[0]), &mut Vec::new()),
            end
        );
    }
}

#[test]
fn a_go_stack_follows_frame_pointers_to_goexit() {
    let it = Fixture::of(frames_library().edit("objcopy --add-section .go.buildinfo=/bin/sh"));
    let (leaf, goexit) = (it.at("spins_without_table"), it.at("goexit_return"));
    let stack = [it.at("plain_return"), 0, goexit];
    assert_eq!(
        it.unwind(leaf, &[(RBP, STACK + 8)], &stack),
        (vec![leaf, goexit - 1], End::Complete)
    );
    assert_eq!(it.unwind(leaf, &[], &stack), (vec![leaf], End::NoRule));
}

#[test]
fn a_frame_pointer_is_trusted_in_an_image_that_holds_v8() {
    let command = "gcc -shared -nostdlib -Wl,-e,root,--defsym=_ZN2v87Isolate3NewEv=0";
    let it = Fixture::of(Binary::build(command, "frames.s"));
    let (leaf, root) = (it.at("spins_without_table"), it.at("root_return"));
    let stack = [it.at("plain_return"), 0, root];
    assert_eq!(
        it.unwind(leaf, &[(RBP, STACK + 8)], &stack),
        (vec![leaf, root - 1], End::Complete)
    );
}
