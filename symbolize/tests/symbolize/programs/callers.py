"""Run by gdb: single-steps a program, and writes its state and gdb's callers at each instruction.

Lines are `map START END OFFSET PATH`, and `step REGISTERS | STACKS | CALLERS | CALLS`, all in hex.
Each of STACKS is `ADDRESS:BYTES`. CALLS are the return addresses of the calls that were seen to happen
and not yet to return. Code that has run often is stepped through without a line.

STEPS names the output, and the vDSO goes beside it. The lines begin at the function in FIRST, if that is set.
"""

import collections
import os
from typing import TextIO

import gdb  # type: ignore

IS_ARM64 = os.uname().machine == "aarch64"
REGISTERS = (
    [f"x{number}" for number in range(31)] + ["sp", "pc"]
    if IS_ARM64
    else "rax rdx rcx rbx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip".split()
)
RED_ZONE = 0 if IS_ARM64 else 128
MAX_VISITS = 1 if IS_ARM64 else 2
# A loop is left after this many rounds. Under emulation, the vDSO would retry its read of the clock for ever.
MAX_ROUNDS = 200
LONGEST_INSTRUCTION = 15
# A signal stack is copied this far.
SIGNAL_STACK_BYTES = 8192


def callers() -> list[int]:
    found: list[int] = []
    frame = gdb.newest_frame()
    while frame is not None and len(found) < 100:
        if frame.type() not in (gdb.INLINE_FRAME, gdb.TAILCALL_FRAME):
            found.append(frame.pc())
        frame = frame.older()
    return found


def register(name: str) -> int:
    return int(gdb.newest_frame().read_register(name)) % 2**64


def memory(start: int, end: int) -> bytes:
    return bytes(gdb.selected_inferior().read_memory(start, end - start))


def note_call(calls: list[tuple[int, int]], last: tuple[int, int, int], now: tuple[int, int, int]) -> None:
    """Each call has the caller's stack pointer, and the return address."""
    (last_pc, last_sp, last_link), (pc, sp, link) = last, now
    while calls and (calls[-1][0] < sp or calls[-1][0] == sp and (not IS_ARM64 or calls[-1][1] == pc)):
        calls.pop()
    if IS_ARM64:
        if pc != last_pc + 4 == link:
            calls.append((sp, link))
        elif sp < last_sp and link != last_link:
            # The kernel has entered a signal handler.
            calls += [(last_sp, last_pc), (sp, link)]
    elif sp == last_sp - 8:
        pushed = int.from_bytes(memory(sp, sp + 8), "little")
        if 0 < pushed - last_pc <= LONGEST_INSTRUCTION:
            calls.append((last_sp, pushed))


def list_code(out: TextIO) -> list[range]:
    code: list[range] = []
    with open(f"/proc/{gdb.selected_inferior().pid}/maps") as maps:
        for span, rights, offset, *rest in map(str.split, maps):
            start, end, path = *(int(it, 16) for it in span.split("-")), rest[-1]
            if path == "[vdso]":
                path = out.name + ".vdso"
                with open(path, "wb") as copy:
                    copy.write(memory(start, end))
            if "x" in rights and path.startswith("/"):
                code.append(range(start, end))
                print(f"map {start:x} {end:x} {offset} {path}", file=out)
    return code


def run_to(address: int | str) -> None:
    gdb.execute(f"tbreak *{address}", to_string=True)
    gdb.execute("continue", to_string=True)


def main() -> None:
    for setting in ["backtrace past-main on", "backtrace past-entry on", "debug-file-directory",
                    "startup-with-shell off", "suppress-cli-notifications on", "trust-readonly-sections on",
                    "stack-cache off", "code-cache off"]:
        gdb.execute(f"set {setting}")
    gdb.execute("unset environment")
    # Otherwise gdb would step over the handler.
    gdb.execute("handle SIGUSR1 stop pass")
    gdb.execute("starti")
    top = register("sp") + 8
    if "FIRST" in os.environ:
        run_to(os.environ["FIRST"])
    visits: collections.Counter[int] = collections.Counter()
    code: list[range] = []
    calls: list[tuple[int, int]] = []
    now, own_sp = (0, 0, 0), 0
    with open(os.environ["STEPS"], "w") as out:
        while gdb.selected_inferior().pid:
            pc, sp = register("pc"), register("sp")
            last, now = now, (pc, sp, register("x30") if IS_ARM64 else 0)
            note_call(calls, last, now)
            if not any(pc in mapping for mapping in code):
                code = list_code(out)
            is_on_own_stack = top - sp < 1 << 20
            own_sp = sp if is_on_own_stack else own_sp
            visits[pc] += 1
            if visits[pc] <= MAX_VISITS and any(pc in mapping for mapping in code):
                spans = [(own_sp - RED_ZONE, top)]
                if not is_on_own_stack:
                    spans.append((sp - RED_ZONE, sp + signal_stack_bytes(sp)))
                stacks = " ".join(f"{start:x}:{memory(start, end).hex()}" for start, end in spans)
                values = [register(name) for name in REGISTERS]
                seen = [pc] + [address for _, address in reversed(calls)]
                words = [" ".join(f"{it:x}" for it in group) for group in (values, callers(), seen)]
                print("step", words[0], "|", stacks, "|", words[1], "|", words[2], file=out)
            # A step takes long under emulation, so a function is entered only once there.
            if IS_ARM64 and visits[pc] > 1 and now[2] == last[0] + 4 != pc:
                run_to(now[2])
            elif IS_ARM64 and visits[pc] > MAX_ROUNDS:
                run_to(calls[-1][1])
            else:
                gdb.execute("stepi", to_string=True)


def signal_stack_bytes(sp: int) -> int:
    with open(f"/proc/{gdb.selected_inferior().pid}/maps") as maps:
        ends = (int(line.split()[0].split("-")[1], 16) for line in maps)
        return min(SIGNAL_STACK_BYTES, min(end for end in ends if end > sp) - sp)


main()
