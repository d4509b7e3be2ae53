"""Prints a Perfetto trace's samples as folded stacks, each under the id of its process.

Usage: perfetto_stacks.py TRACE
"""

import sys
from collections import Counter
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace  # type: ignore

names: dict[int, str] = {}
frames: dict[int, str] = {}
stacks: dict[int, str] = {}
counts: Counter[str] = Counter()
for packet in Trace.FromString(Path(sys.argv[1]).read_bytes()).packet:
    interned = packet.interned_data
    names.update((name.iid, name.str.decode()) for name in interned.function_names)
    frames.update((frame.iid, names[frame.function_name_id]) for frame in interned.frames)
    stacks.update((stack.iid, ";".join(frames[id] for id in stack.frame_ids)) for stack in interned.callstacks)
    if packet.HasField("perf_sample"):
        counts[f"{packet.perf_sample.pid};{stacks[packet.perf_sample.callstack_iid]}"] += 1
for stack, count in counts.items():
    print(stack, count)
