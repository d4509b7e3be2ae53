"""Makes gdb print the variables of each frame of a core file's current thread, as JSON."""

import json

import gdb  # type: ignore


def text(symbol: gdb.Symbol, frame: gdb.Frame) -> str:
    try:
        value = symbol.value(frame)
        if value.is_optimized_out:
            return "<optimized out>"
        code = value.type.strip_typedefs().code
        if code in (gdb.TYPE_CODE_REF, gdb.TYPE_CODE_RVALUE_REF):
            return hex(int(value.referenced_value().address))
        if code == gdb.TYPE_CODE_PTR:
            return hex(int(value))
        if code in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION, gdb.TYPE_CODE_ARRAY):
            return "..."
        return str(value.format_string(raw=True))
    except gdb.error as error:
        return f"<{error}>"


def variables(frame: gdb.Frame) -> list[tuple[str, str]]:
    found = []
    try:
        block = frame.block()
    except RuntimeError:
        return []
    while block and not block.is_static:
        symbols = (it for it in block if it.is_argument or it.is_variable or it.is_constant)
        found += [(it.name, text(it, frame)) for it in symbols]
        block = None if block.function else block.superblock
    return found


frames = []
current = gdb.newest_frame()
while current:
    if current.type() != gdb.TAILCALL_FRAME:
        current.select()
        frames.append((current.pc(), variables(current)))
    current = current.older()
print("frames:", json.dumps(frames))
