"""Decodes a trace with Perfetto's own schema, and prints what it holds as JSON.

Usage: perfetto_schema.py TRACE
"""

import json
import sys
from collections import Counter
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent  # type: ignore

trace = Trace.FromString(Path(sys.argv[1]).read_bytes())
size = trace.ByteSize()
trace.DiscardUnknownFields()
assert trace.ByteSize() == size, "some fields are not in the schema"

interned: dict[int, str] = {}
tracks: dict[int, str] = {}
slices: Counter[str] = Counter()
points: Counter[str] = Counter()
kinds: Counter[str] = Counter()
for packet in trace.packet:
    interned.update((name.iid, name.name) for name in packet.interned_data.event_names)
    tracks[packet.track_descriptor.uuid] = packet.track_descriptor.name
    kinds["samples"] += packet.HasField("perf_sample")
    kinds.update(event.WhichOneof("event") for event in packet.ftrace_events.event)
    if packet.HasField("track_event"):
        event = packet.track_event
        kinds[TrackEvent.Type.Name(event.type)] += 1
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            slices[event.name or interned[event.name_iid]] += 1
        if event.type == TrackEvent.TYPE_COUNTER:
            points[tracks[event.track_uuid]] += 1
print(json.dumps({"slices": slices, "points": points, "kinds": kinds}))
