//! What probes have to know of one instruction: where it leads, and what the kernel does with it.

use iced_x86::{
    Code, ConditionCode, EncodingKind, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess,
    Register,
};

use super::code::decode;
use super::registers::RegisterWords;
use crate::arch::common::{Flow, Probing};

const LOCK: u8 = 0xf0;
const OPERAND_SIZE: u8 = 0x66;
/// The kernel refuses these prefixes: lock, es, cs, ss and ds, which also spells `notrack`.
const REFUSED_PREFIXES: [u8; 5] = [LOCK, 0x26, 0x2e, 0x36, 0x3e];
/// The kernel takes any instruction with this opcode for a nop, even `xchg %rax, %r8`.
const NOP: u8 = 0x90;

/// One decoded instruction.
#[derive(Clone, Copy)]
pub(crate) struct Instruction {
    pub(super) inner: iced_x86::Instruction,
    first_byte: u8,
    /// The first byte that is no prefix.
    opcode: u8,
    has_refused_prefix: bool,
    has_size_prefix: bool,
}

impl Instruction {
    /// Returns the instructions of `code`, up to the first that is invalid or cut off.
    pub fn decode(code: &[u8], address: u64) -> impl Iterator<Item = Self> {
        decode(code, address).map(move |inner| {
            let bytes = &code[inner.ip().wrapping_sub(address) as usize..][..inner.len()];
            let count = bytes.iter().take_while(|it| is_prefix(**it)).count();
            let prefixes = &bytes[..count];
            Self {
                inner,
                first_byte: bytes[0],
                opcode: bytes.get(count).copied().unwrap_or_default(),
                has_refused_prefix: prefixes.iter().any(|it| REFUSED_PREFIXES.contains(it)),
                has_size_prefix: prefixes.contains(&OPERAND_SIZE),
            }
        })
    }

    pub fn address(&self) -> u64 {
        self.inner.ip()
    }

    pub fn end(&self) -> u64 {
        self.inner.next_ip()
    }

    pub fn flow(&self) -> Flow {
        let (inner, target) = (&self.inner, self.inner.near_branch_target());
        match inner.flow_control() {
            // Compilers do not know that this traps, and put code after it.
            _ if inner.mnemonic() == Mnemonic::Hlt => Flow::Call(None),
            FlowControl::Next => Flow::Next,
            FlowControl::UnconditionalBranch => Flow::Jump(target),
            FlowControl::ConditionalBranch => Flow::Branch(target),
            FlowControl::XbeginXabortXend if inner.mnemonic() == Mnemonic::Xbegin => {
                Flow::Branch(target)
            }
            FlowControl::XbeginXabortXend => Flow::Next,
            FlowControl::IndirectBranch => Flow::IndirectJump,
            FlowControl::Return => Flow::Return,
            FlowControl::Call if inner.is_call_near() => Flow::Call(Some(target)),
            // A debugger or a signal handler may go on after a breakpoint.
            FlowControl::Call | FlowControl::IndirectCall | FlowControl::Interrupt => {
                Flow::Call(None)
            }
            FlowControl::Exception => Flow::Stop,
        }
    }

    /// Returns what a conditional jump tests.
    pub fn condition(&self) -> Option<Condition> {
        (self.inner.is_jcc_short_or_near()).then(|| Condition(self.inner.condition_code()))
    }

    pub fn probing(&self) -> Probing {
        let inner = &self.inner;
        let is_relative =
            inner.is_jmp_short_or_near() || inner.is_jcc_short_or_near() || inner.is_call_near();
        let is_short_push = inner.code() == Code::Push_r64
            && (inner.len() == 1 || inner.len() == 2 && self.first_byte == 0x41);
        if self.has_refused_prefix || self.has_size_prefix && self.flow() != Flow::Next {
            Probing::Unsafe
        } else if is_relative || is_short_push || self.first_byte == NOP {
            Probing::Emulated
        } else if self.can_be_stepped() {
            Probing::Stepped
        } else {
            Probing::Unsafe
        }
    }

    fn can_be_stepped(&self) -> bool {
        use Mnemonic::*;
        let inner = &self.inner;
        if inner.flow_control() != FlowControl::Next {
            return matches!(
                inner.code(),
                Code::Retnq | Code::Retnq_imm16 | Code::Jmp_rm64
            ) && inner.memory_base() != Register::EIP;
        }
        // Some kernels turn a probe on a long nop into a call, which overwrites the red zone. The
        // others here see or change the trap flag, or may trap themselves.
        let is_special = matches!(
            inner.mnemonic(),
            Nop | Reservednop | Pushf | Pushfq | Popf | Popfq | Lss | Cpuid | Rdtsc | Rdtscp
        );
        inner.encoding() == EncodingKind::Legacy
            && !is_special
            && self.opcode != NOP
            && !inner.is_privileged()
            && !inner.is_string_instruction()
            && !inner.op0_register().is_segment_register()
            && inner.memory_base() != Register::EIP
    }

    /// Whether a copy of it needs a fix-up to reach the same memory.
    pub fn needs_fixup(&self) -> bool {
        self.inner.is_ip_rel_memory_operand()
    }

    /// Whether it only marks a place that an indirect branch may lead to.
    pub fn is_branch_marker(&self) -> bool {
        self.inner.mnemonic() == Mnemonic::Endbr64
    }

    /// Whether it is of the kind that fills the room between pieces of code.
    pub fn is_padding(&self) -> bool {
        matches!(self.inner.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
    }

    /// Whether it can take long by itself, so that a call's time has to include it.
    pub fn may_take_long(&self) -> bool {
        self.inner.is_string_instruction()
    }

    pub fn moves_stack(&self) -> bool {
        self.writes(Register::RSP, &mut InstructionInfoFactory::new())
    }

    /// Whether a jump may lead to `address`, which is in this instruction. glibc jumps over a
    /// `lock` prefix while a process has one thread, and no probe is ever put there.
    pub fn can_be_entered_at(&self, address: u64) -> bool {
        let skipped = address.wrapping_sub(self.address());
        skipped == 0 || skipped == 1 && self.first_byte == LOCK
    }

    /// Returns the fixed address that it reads or writes.
    pub fn accessed_address(&self) -> Option<u64> {
        let inner = &self.inner;
        let touches = !matches!(inner.mnemonic(), Mnemonic::Lea | Mnemonic::Nop);
        (touches && inner.is_ip_rel_memory_operand()).then(|| inner.ip_rel_memory_address())
    }

    /// Returns the fixed address that it puts in a register.
    pub fn taken_address(&self) -> Option<u64> {
        let inner = &self.inner;
        (inner.mnemonic() == Mnemonic::Lea && inner.is_ip_rel_memory_operand())
            .then(|| inner.ip_rel_memory_address())
    }

    pub(super) fn writes(&self, register: Register, factory: &mut InstructionInfoFactory) -> bool {
        use OpAccess::*;
        factory.info(&self.inner).used_registers().iter().any(|it| {
            it.register().full_register() == register
                && matches!(it.access(), Write | CondWrite | ReadWrite | ReadCondWrite)
        })
    }
}

fn is_prefix(byte: u8) -> bool {
    REFUSED_PREFIXES.contains(&byte) || matches!(byte, 0x40..=0x4f | 0x64..=0x67 | 0xf2 | 0xf3)
}

/// What a conditional jump tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Condition(ConditionCode);

impl Condition {
    /// Whether the jump is taken with this value of rflags.
    pub fn holds(self, _registers: &RegisterWords, flags: u64) -> bool {
        let [carry, parity, zero, sign, overflow] = [0, 2, 6, 7, 11].map(|it| flags >> it & 1 != 0);
        match self.0 {
            ConditionCode::None => true,
            ConditionCode::o => overflow,
            ConditionCode::no => !overflow,
            ConditionCode::b => carry,
            ConditionCode::ae => !carry,
            ConditionCode::e => zero,
            ConditionCode::ne => !zero,
            ConditionCode::be => carry || zero,
            ConditionCode::a => !carry && !zero,
            ConditionCode::s => sign,
            ConditionCode::ns => !sign,
            ConditionCode::p => parity,
            ConditionCode::np => !parity,
            ConditionCode::l => sign != overflow,
            ConditionCode::ge => sign == overflow,
            ConditionCode::le => zero || sign != overflow,
            ConditionCode::g => !zero && sign == overflow,
        }
    }
}
