//! One instruction: where it leads, and what the kernel does with it under a uprobe.

use super::abi::INSTRUCTION;
use super::operation::{Operation, Word, ZERO};
use super::registers::{RegisterWords, SP};
use crate::arch::common::{Flow, Probing};

const NOP: Word = Word(0xd503_201f);
/// `paciasp` and `pacibsp` sign the return address, and are landing pads too.
const SIGNING: [Word; 2] = [Word(0xd503_233f), Word(0xd503_237f)];

/// One decoded instruction.
#[derive(Clone, Copy)]
pub(crate) struct Instruction {
    address: u64,
    pub(super) word: Word,
}

impl Instruction {
    /// Returns the instructions of `code`, up to the first that is invalid or cut off.
    pub fn decode(code: &[u8], address: u64) -> impl Iterator<Item = Self> {
        Self::words(code, address).take_while(Self::is_valid)
    }

    /// Returns each word of `code` as an instruction, even one that is data.
    pub(super) fn words(code: &[u8], address: u64) -> impl Iterator<Item = Self> {
        let code = if address.is_multiple_of(INSTRUCTION) {
            code
        } else {
            &[]
        };
        (code.as_chunks().0.iter().zip(0..)).map(move |(&bytes, index)| Self {
            address: address.wrapping_add(index * INSTRUCTION),
            word: Word(u32::from_le_bytes(bytes)),
        })
    }

    /// Only the unallocated groups of encodings are told from instructions. The branches that compare two
    /// values count as those, since the kernel would lose their jump under a uprobe.
    fn is_valid(&self) -> bool {
        match self.word.bits(25, 4) {
            _ if self.word.matches(0x7e00_0000, 0x7400_0000) => false,
            0b0000 => self.word.bit(31) || self.is_undefined(),
            group => group != 0b0001 && group != 0b0011,
        }
    }

    /// Whether it is `udf`, as a word of zeros is.
    fn is_undefined(&self) -> bool {
        self.word.matches(0xffff_0000, 0)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn end(&self) -> u64 {
        self.address.wrapping_add(INSTRUCTION)
    }

    pub(super) fn operation(&self) -> Operation {
        Operation::decode(self.word, self.address)
    }

    pub fn flow(&self) -> Flow {
        let word = self.word;
        let target = |lowest, count| {
            self.address
                .wrapping_add_signed(word.signed(lowest, count) << 2)
        };
        match word.0 >> 24 {
            0x14..=0x17 => Flow::Jump(target(0, 26)),
            0x94..=0x97 => Flow::Call(Some(target(0, 26))),
            0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => Flow::Branch(target(5, 19)),
            0x36 | 0x37 | 0xb6 | 0xb7 => Flow::Branch(target(5, 14)),
            0xd6 | 0xd7 => match word.bits(21, 3) {
                0 => Flow::IndirectJump,
                1 => Flow::Call(None),
                2 => Flow::Return,
                _ => Flow::Stop,
            },
            0xd4 if self.is_system_call() => Flow::Call(None),
            0xd4 => Flow::Stop,
            _ if self.is_undefined() => Flow::Stop,
            _ => Flow::Next,
        }
    }

    pub(super) fn is_system_call(&self) -> bool {
        self.word.matches(0xffe0_001f, 0xd400_0001)
    }

    /// Whether execution never goes on to the next instruction.
    pub(super) fn ends_path(&self) -> bool {
        !matches!(self.flow(), Flow::Next | Flow::Call(_) | Flow::Branch(_))
    }

    /// Returns the register that has the target of an indirect jump, an indirect call or a return.
    pub(super) fn target_register(&self) -> Option<u8> {
        const LINK_REGISTER_AUTHENTICATED: u32 = 0xd65f_0bff;
        match self.word {
            word if word.matches(!0x400, LINK_REGISTER_AUTHENTICATED) => Some(super::registers::LR),
            word => word
                .matches(0xfe00_0000, 0xd600_0000)
                .then(|| word.register(5)),
        }
    }

    /// Returns what a conditional jump tests.
    pub fn condition(&self) -> Option<Condition> {
        matches!(self.flow(), Flow::Branch(_)).then_some(Condition(self.word.0))
    }

    /// This follows `arm_probe_decode_insn` of Linux 6.1.
    pub fn probing(&self) -> Probing {
        let word = self.word;
        let authenticates = self.target_register().is_some() && word.bit(11);
        let is_of_system =
            word.matches(0xfe00_0000, 0xd400_0000) && !self.is_branch_marker() && word != NOP;
        match self.operation() {
            _ if authenticates || is_of_system || self.is_exclusive() || self.is_undefined() => {
                Probing::Unsafe
            }
            // The kernel does not know `bc.cond`, and would lose its jump.
            _ if word.matches(0xff00_0010, 0x5400_0010) => Probing::Unsafe,
            // Older kernels run it on their own memory, and newer ones refuse it.
            Operation::Literal { .. } => Probing::Unsafe,
            Operation::Address { .. } => Probing::Emulated,
            _ if self.flow() != Flow::Next => Probing::Emulated,
            _ => Probing::Stepped,
        }
    }

    /// Whether it is an exclusive or ordered access, or a part of a copy that may restart.
    fn is_exclusive(&self) -> bool {
        self.word.matches(0x3f00_0000, 0x0800_0000) || self.word.matches(0x3b20_0c00, 0x1900_0400)
    }

    /// Whether a copy of it needs a fix-up to reach the same memory. The kernel copies none such.
    pub fn needs_fixup(&self) -> bool {
        false
    }

    /// Whether it only marks a place that an indirect branch may lead to.
    pub fn is_branch_marker(&self) -> bool {
        self.word.matches(0xffff_ff3f, 0xd503_241f) || SIGNING.contains(&self.word)
    }

    /// Whether it is of the kind that fills the room between pieces of code.
    pub fn is_padding(&self) -> bool {
        self.word == NOP || self.word == Word(0)
    }

    /// Whether it can take long by itself, so that a call's time has to include it. A trap between
    /// an exclusive load and its store would also make the pair repeat for ever.
    pub fn may_take_long(&self) -> bool {
        self.is_exclusive()
    }

    pub fn moves_stack(&self) -> bool {
        self.operation().writes(SP)
    }

    /// Whether a jump may lead to `address`, which is in this instruction.
    pub fn can_be_entered_at(&self, address: u64) -> bool {
        address == self.address
    }

    /// Returns the fixed address that it reads.
    pub fn accessed_address(&self) -> Option<u64> {
        match self.operation() {
            Operation::Literal { address, .. } => Some(address),
            _ => None,
        }
    }

    /// Returns the fixed address that it puts in a register by itself.
    pub fn taken_address(&self) -> Option<u64> {
        match self.operation() {
            Operation::Address {
                address,
                is_page: false,
                ..
            } => Some(address),
            _ => None,
        }
    }
}

/// What a conditional jump tests. It is the jump's own word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Condition(u32);

impl Condition {
    /// Whether the jump is taken with these registers, and this value of PSTATE.
    pub fn holds(self, registers: &RegisterWords, flags: u64) -> bool {
        let word = Word(self.0);
        if word.0 >> 24 != 0x54 {
            let value = match word.register(0) {
                ZERO => 0,
                number => registers[usize::from(number)],
            };
            let tested = match word.bit(25) {
                true => 1 << (word.bits(31, 1) << 5 | word.bits(19, 5)),
                false if word.bit(31) => u64::MAX,
                false => u32::MAX.into(),
            };
            return (value & tested != 0) == word.bit(24);
        }
        let [negative, zero, carry, overflow] = [31, 30, 29, 28].map(|it| flags >> it & 1 != 0);
        let holds = match word.bits(1, 3) {
            0 => zero,
            1 => carry,
            2 => negative,
            3 => overflow,
            4 => carry && !zero,
            5 => negative == overflow,
            6 => negative == overflow && !zero,
            _ => return true,
        };
        holds != word.bit(0)
    }
}
