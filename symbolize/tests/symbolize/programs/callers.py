"""Run by gdb: single-steps a program, and writes its state and gdb's callers at each instruction.

Lines are `map START END OFFSET PATH`, and `step REGISTERS | STACK | CALLERS | CALLS`, all in hex.
CALLS are the return addresses of the calls that were seen to happen and not yet to return.
Code that has run often is stepped through without a line.
"""

import collections
import os

import gdb  # type: ignore

REGISTERS = "rax rdx rcx rbx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip".split()
RED_ZONE = 128
MAX_VISITS = 2
LONGEST_INSTRUCTION = 15


def callers() -> list[int]:
    found: list[int] = []
    frame = gdb.newest_frame()
    while frame is not None and len(found) < 100:
        if frame.type() not in (gdb.INLINE_FRAME, gdb.TAILCALL_FRAME):
            found.append(frame.pc())
        frame = frame.older()
    return found


def main() -> None:
    for setting in ["backtrace past-main on", "backtrace past-entry on", "debug-file-directory",
                    "startup-with-shell off", "suppress-cli-notifications on",
                    "stack-cache off", "code-cache off"]:
        gdb.execute(f"set {setting}")
    gdb.execute("unset environment")
    # Otherwise gdb would step over the handler.
    gdb.execute("handle SIGUSR1 stop pass")
    gdb.execute("starti")
    process = gdb.selected_inferior()
    top = int(gdb.newest_frame().read_register("rsp")) + 8
    visits: collections.Counter[int] = collections.Counter()
    code: list[range] = []
    calls: list[tuple[int, int]] = []
    pc = sp = 0
    with open(os.environ["STEPS"], "w") as out:
        while process.pid:
            frame = gdb.newest_frame()
            last_pc, last_sp, pc, sp = pc, sp, frame.pc(), int(frame.read_register("rsp"))
            while calls and calls[-1][0] <= sp:
                calls.pop()
            if sp == last_sp - 8:
                pushed = int.from_bytes(process.read_memory(sp, 8).tobytes(), "little")
                if 0 < pushed - last_pc <= LONGEST_INSTRUCTION:
                    calls.append((last_sp, pushed))
            if not any(pc in mapping for mapping in code):
                code.clear()
                with open(f"/proc/{process.pid}/maps") as maps:
                    for span, rights, offset, *rest in map(str.split, maps):
                        start, end = span.split("-")
                        if "x" in rights and rest[-1].startswith("/"):
                            code.append(range(int(start, 16), int(end, 16)))
                            print("map", start, end, offset, rest[-1], file=out)
            visits[pc] += 1
            if visits[pc] <= MAX_VISITS:
                values = [int(frame.read_register(name)) % 2**64 for name in REGISTERS]
                low = sp - RED_ZONE
                stack = process.read_memory(low, top - low).hex()
                seen = [pc] + [address for _, address in reversed(calls)]
                words = [" ".join(f"{it:x}" for it in group) for group in (values, callers(), seen)]
                print("step", words[0], "|", stack, "|", words[1], "|", words[2], file=out)
            gdb.execute("stepi", to_string=True)


main()
