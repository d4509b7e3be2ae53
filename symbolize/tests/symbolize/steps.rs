//! Compares the unwinder with gdb, at each instruction that `programs/callers.py` has recorded.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tracyd_symbolize::{
    AddressSpace, End, FileOffset, Image, Mapping, Memory, ModuleOffset, ProcessAddress, Registers,
    Symbols, Unwinder,
};

/// Each has its address, and its bytes in hex.
struct Stacks<'a>(Vec<(u64, &'a str)>);

impl Memory for Stacks<'_> {
    fn read_u64(&self, address: ProcessAddress) -> Option<u64> {
        self.0.iter().find_map(|(start, hex)| {
            let offset = usize::try_from(address.0.checked_sub(*start)?.checked_mul(2)?).ok()?;
            Some(number(hex.get(offset..)?.get(..16)?).swap_bytes())
        })
    }
}

fn number(hex: &str) -> u64 {
    u64::from_str_radix(hex, 16).unwrap()
}

/// How many steps had each outcome, by their innermost function.
pub struct Outcomes(BTreeMap<(&'static str, String), u32>);

impl Outcomes {
    /// `locate` says where a file of the log is now.
    pub fn of(log: &str, locate: impl Fn(&Path) -> PathBuf) -> Self {
        let (mut space, mut unwinder) = (AddressSpace::new(), Unwinder::new());
        let (mut images, mut symbols) = (HashMap::new(), HashMap::new());
        let (mut frames, mut outcomes) = (Vec::new(), BTreeMap::<_, u32>::new());
        for line in log.lines() {
            if let ["map", start, end, offset, path] = line.splitn(5, ' ').collect::<Vec<_>>()[..] {
                let image = images.entry(path).or_insert_with(|| {
                    Arc::new(Image::open(File::open(locate(Path::new(path))).unwrap()).unwrap())
                });
                symbols.entry(path).or_insert_with(|| Symbols::new(image));
                space.map(Mapping {
                    start: ProcessAddress(number(start)),
                    end: ProcessAddress(number(end)),
                    file_offset: FileOffset(number(offset)),
                    image: Some(image.clone()),
                    anonymous: false,
                    module: path,
                });
                continue;
            }
            let parts: Vec<_> = line["step".len()..].split('|').map(str::trim).collect();
            let numbers = |text: &str| text.split(' ').map(number).collect::<Vec<_>>();
            let registers = Registers::new(numbers(parts[0]).try_into().unwrap());
            let copies = parts[1].split(' ').filter_map(|it| it.split_once(':'));
            let stack = Stacks(copies.map(|(start, hex)| (number(start), hex)).collect());
            let end = unwinder.unwind(&space, registers, &stack, &mut frames);
            // Past the entry point gdb goes on, with words that are no addresses. It also shows a null call's target.
            let [theirs, seen] = [parts[2], parts[3]].map(|part| -> Vec<_> {
                let addresses = numbers(part).into_iter().filter(|&it| it != 0);
                addresses
                    .map_while(|it| space.locate(ProcessAddress(it)))
                    .collect()
            });
            let agrees = |others: &[(&str, ModuleOffset)]| {
                frames.iter().zip(others).all(|(ours, &(module, offset))| {
                    ours.module == module
                        && (ours.offset..=ours.offset.wrapping_add(1)).contains(&offset)
                })
            };
            // The calls that were seen may begin above the program's entry point.
            let is_as_seen = end == End::Complete && frames.len() >= seen.len() && agrees(&seen);
            let leaf = symbols
                .get_mut(frames[0].module)
                .unwrap()
                .resolve(frames[0].offset);
            let leaf = leaf.map_or(String::new(), |mut it| it.frames.pop().unwrap().function);
            // A throw ends with libgcc writing the handler's registers over its own frame, which misleads gdb too.
            let is_overwritten = ["uw_install_context", "_Unwind_"]
                .iter()
                .any(|it| leaf.starts_with(it))
                && !theirs.starts_with(&seen);
            let outcome = match (frames.len().cmp(&theirs.len()), end) {
                // gdb believes a table that is wrong.
                _ if !agrees(&theirs) && is_as_seen => "better",
                _ if !agrees(&theirs) => "other",
                (Ordering::Equal, End::Complete) => "same",
                (Ordering::Less, End::Complete) => "other",
                (Ordering::Less | Ordering::Equal, _) => "cut",
                // gdb stops short in the C runtime's stubs, and in libc until the loader announces it.
                (Ordering::Greater, _) if is_as_seen => "further",
                (Ordering::Greater, _) if is_overwritten => "overwritten",
                (Ordering::Greater, _) => "other",
            };
            if ["other", "cut"].contains(&outcome) {
                let ours = Vec::from_iter(frames.iter().map(|it| (it.module, it.offset)));
                println!("{outcome} in {leaf}, {end}: {ours:x?} against {theirs:x?}");
            }
            *outcomes.entry((outcome, leaf)).or_default() += 1;
        }
        Self(outcomes)
    }

    pub fn total(&self, outcome: &str) -> u32 {
        let counts = self.0.iter().filter(|((it, _), _)| *it == outcome);
        counts.map(|(_, count)| count).sum()
    }

    /// No step has a wrong frame, and some steps in each of these functions have gdb's whole stack.
    #[track_caller]
    pub fn assert_agree(&self, functions: &[&str]) {
        let totals = ["same", "further", "better", "overwritten", "cut", "other"]
            .map(|it| format!("{it} {}", self.total(it)));
        println!("{}", totals.join(", "));
        assert_eq!(self.total("other"), 0);
        for &function in functions {
            assert!(
                self.0.contains_key(&("same", function.into())),
                "{function}"
            );
        }
    }
}
