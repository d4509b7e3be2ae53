//! Decodes what an instruction does to the general registers and to memory, as far as frames, tables
//! and constants need it. The encodings are those of the Arm Architecture Reference Manual, chapter C4.

use super::registers::SP;

/// The number for the zero register. An instruction encodes it as it does the stack pointer.
pub(super) const ZERO: u8 = 32;

/// An instruction's effect. Registers have their DWARF numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    /// `to = from + amount`, in 64 bits. A move has the amount 0.
    Add {
        to: u8,
        from: u8,
        amount: i64,
    },
    /// `to = left ± (right << shift)`, in 64 bits.
    Sum {
        to: u8,
        left: u8,
        right: u8,
        subtracts: bool,
        shift: u32,
        /// Whether a part of `right` is sign-extended first.
        is_signed: bool,
    },
    Constant {
        to: u8,
        value: u64,
    },
    /// Replaces 16 bits of `to`, from bit `shift` on.
    Insert {
        to: u8,
        value: u64,
        shift: u32,
    },
    /// `adr`, or `adrp` if it `is_page`.
    Address {
        to: u8,
        address: u64,
        is_page: bool,
    },
    /// Loads from a fixed address.
    Literal {
        to: u8,
        address: u64,
    },
    /// Compares a register with a constant.
    Compare {
        value: u64,
    },
    Access(Access),
    /// Loads `size` bytes from `base` plus an index register.
    Indexed {
        to: u8,
        base: u8,
        size: u64,
        is_signed: bool,
    },
    /// Anything else, with the registers that it may write.
    Other([u8; 2]),
}

/// A load or a store at a register plus a constant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Access {
    pub is_load: bool,
    /// The general registers that it moves, to or from consecutive places.
    pub registers: [Option<u8>; 2],
    /// Whether each of them is moved in full.
    pub is_whole: bool,
    pub base: u8,
    pub offset: i64,
    /// What is added to `base` afterwards.
    pub writeback: i64,
}

/// The bits of an instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Word(pub u32);

impl Word {
    pub fn matches(self, mask: u32, pattern: u32) -> bool {
        self.0 & mask == pattern
    }

    pub fn bits(self, lowest: u32, count: u32) -> u32 {
        self.0 >> lowest & ((1 << count) - 1)
    }

    pub fn bit(self, index: u32) -> bool {
        self.bits(index, 1) != 0
    }

    pub fn signed(self, lowest: u32, count: u32) -> i64 {
        (((self.0 << (32 - lowest - count)) as i32) >> (32 - count)).into()
    }

    /// Returns a register of a field in which 31 is the zero register.
    pub fn register(self, lowest: u32) -> u8 {
        match self.register_or_sp(lowest) {
            SP => ZERO,
            number => number,
        }
    }

    fn register_or_sp(self, lowest: u32) -> u8 {
        self.bits(lowest, 5) as u8
    }

    fn is_wide(self) -> bool {
        self.bit(31)
    }
}

impl Operation {
    const NONE: Self = Self::Other([ZERO; 2]);

    pub fn decode(word: Word, address: u64) -> Self {
        match word.bits(25, 4) {
            0b1000 | 0b1001 => with_immediate(word, address),
            0b0101 | 0b1101 => with_registers(word),
            0b0100 | 0b0110 | 0b1100 | 0b1110 => with_memory(word, address),
            // This is `mrs`.
            0b1010 if word.matches(0xffe0_0000, 0xd520_0000) => writing(word.register(0)),
            // These are `addvl` and `addpl`, which make room for scalable vectors.
            0b0010 if word.matches(0xffa0_f000, 0x0420_5000) => writing(word.register_or_sp(0)),
            0b0111 | 0b1111 if moves_from_vector(word) => writing(word.register(0)),
            _ => Self::NONE,
        }
    }

    pub fn writes(self, register: u8) -> bool {
        match self {
            Self::Add { to, .. }
            | Self::Sum { to, .. }
            | Self::Constant { to, .. }
            | Self::Insert { to, .. }
            | Self::Address { to, .. }
            | Self::Literal { to, .. }
            | Self::Indexed { to, .. } => to == register,
            Self::Compare { .. } => false,
            Self::Access(it) => {
                it.is_load && it.registers.contains(&Some(register))
                    || it.writeback != 0 && it.base == register
            }
            Self::Other(written) => written.contains(&register),
        }
    }
}

fn writing(register: u8) -> Operation {
    Operation::Other([register, ZERO])
}

fn with_immediate(word: Word, address: u64) -> Operation {
    let (to, sets_flags) = (word.register(0), word.bit(29));
    match word.bits(23, 3) {
        0b000 | 0b001 => {
            let (distance, is_page) = (
                word.signed(5, 19) << 2 | i64::from(word.bits(29, 2)),
                word.bit(31),
            );
            let address = match is_page {
                true => (address & !0xfff).wrapping_add_signed(distance << 12),
                false => address.wrapping_add_signed(distance),
            };
            Operation::Address {
                to,
                address,
                is_page,
            }
        }
        0b010 => {
            let (size, subtracts) = (word.bits(10, 12) << (12 * word.bits(22, 1)), word.bit(30));
            match if sets_flags {
                to
            } else {
                word.register_or_sp(0)
            } {
                ZERO if subtracts => Operation::Compare { value: size.into() },
                to if word.is_wide() => Operation::Add {
                    to,
                    from: word.register_or_sp(5),
                    amount: if subtracts {
                        -i64::from(size)
                    } else {
                        size.into()
                    },
                },
                to => writing(to),
            }
        }
        // Only `ands` of the logical operations cannot write the stack pointer.
        0b100 if word.bits(29, 2) != 0b11 => writing(word.register_or_sp(0)),
        0b101 => {
            let (value, shift) = (u64::from(word.bits(5, 16)), 16 * word.bits(21, 2));
            let all = u64::MAX >> if word.is_wide() { 0 } else { 32 };
            match word.bits(29, 2) {
                0b00 => Operation::Constant {
                    to,
                    value: !(value << shift) & all,
                },
                0b10 => Operation::Constant {
                    to,
                    value: value << shift,
                },
                _ => Operation::Insert { to, value, shift },
            }
        }
        _ => writing(to),
    }
}

fn with_registers(word: Word) -> Operation {
    let (to, right, subtracts) = (word.register(0), word.register(16), word.bit(30));
    if word.matches(0xffe0_ffe0, 0xaa00_03e0) {
        match right {
            ZERO => Operation::Constant { to, value: 0 },
            from => Operation::Add {
                to,
                from,
                amount: 0,
            },
        }
    } else if word.matches(0xbfe0_0000, 0x8b00_0000) {
        let (left, shift) = (word.register(5), word.bits(10, 6));
        Operation::Sum {
            to,
            left,
            right,
            subtracts,
            shift,
            is_signed: false,
        }
    } else if word.matches(0xbfe0_0000, 0x8b20_0000) {
        let (to, left) = (word.register_or_sp(0), word.register_or_sp(5));
        let (shift, is_signed) = (word.bits(10, 3), word.bit(15));
        Operation::Sum {
            to,
            left,
            right,
            subtracts,
            shift,
            is_signed,
        }
    } else if word.matches(0x1fe0_0000, 0x1a40_0000)
        || word.matches(0xffff_c000, 0xdac1_0000) && word.bits(10, 6) < 16
    {
        // The first are conditional comparisons. The others add or remove a pointer's signature.
        Operation::NONE
    } else {
        writing(to)
    }
}

fn with_memory(word: Word, address: u64) -> Operation {
    let (first, base, is_vector) = (word.register(0), word.register_or_sp(5), word.bit(26));
    let (size_bits, kind) = (word.bits(30, 2), word.bits(22, 2));
    let access = |is_load, second: Option<u8>, is_whole, mode, offset| {
        Operation::Access(Access {
            is_load,
            registers: [Some(first), second].map(|it| it.filter(|_| !is_vector)),
            is_whole,
            base,
            offset: if mode == POST_INDEX { 0 } else { offset },
            writeback: if [POST_INDEX, PRE_INDEX].contains(&mode) {
                offset
            } else {
                0
            },
        })
    };
    const POST_INDEX: u32 = 0b01;
    const PRE_INDEX: u32 = 0b11;
    match word.bits(28, 2) {
        0b10 => {
            let scale = if is_vector {
                2 + size_bits
            } else {
                2 + size_bits / 2
            };
            let offset = word.signed(15, 7) << scale;
            access(
                word.bit(22),
                Some(word.register(10)),
                size_bits == 0b10,
                word.bits(23, 2),
                offset,
            )
        }
        0b01 if !word.bit(24) => Operation::Literal {
            to: if is_vector || size_bits == 0b11 {
                ZERO
            } else {
                first
            },
            address: address.wrapping_add_signed(word.signed(5, 19) << 2),
        },
        // This only prefetches.
        0b11 if !is_vector
            && (size_bits, kind) == (0b11, 0b10)
            && (word.bit(24)
                || !word.matches(0x20_0400, 0x20_0400) && !word.matches(0x20_0c00, 0x20_0000)) =>
        {
            Operation::NONE
        }
        0b11 if word.bit(24) => {
            let scale = if is_vector && kind >= 0b10 {
                4
            } else {
                size_bits
            };
            access(
                kind != 0,
                None,
                size_bits == 0b11,
                0,
                i64::from(word.bits(10, 12)) << scale,
            )
        }
        0b11 if !word.bit(21) => access(
            kind != 0,
            None,
            size_bits == 0b11,
            word.bits(10, 2),
            word.signed(12, 9),
        ),
        0b11 if word.bits(10, 2) == 0b10 => match kind {
            1.. if !is_vector => Operation::Indexed {
                to: first,
                base,
                size: 1 << size_bits,
                is_signed: kind > 1,
            },
            _ => Operation::NONE,
        },
        // Vector structures may advance their base.
        0b00 if is_vector => writing(if word.bit(23) { base } else { ZERO }),
        // Exclusive and ordered accesses. A store's status and a swap's old value go to the other field.
        0b00 if word.bit(22) && !word.matches(0xa0_0000, 0xa0_0000) => {
            Operation::Other([first, word.register(10)])
        }
        0b00 => writing(word.register(16)),
        _ => writing(if is_vector { ZERO } else { first }),
    }
}

/// Whether a floating-point or vector instruction puts its result in a general register.
fn moves_from_vector(word: Word) -> bool {
    let converts = word.matches(0x5f20_fc00, 0x1e20_0000)
        && !matches!(word.bits(16, 3), 0b010 | 0b011 | 0b111);
    converts || word.matches(0xbfe0_ec00, 0x0e00_2c00)
}
