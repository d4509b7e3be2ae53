"""Reads OTLP profiles with the protocol's own generated package.

`otlp.py FILE` prints one request as JSON. Without a file it is a backend on port 4318, which appends
a line of JSON to `requests` for each request. It first gives the answers that are queued in the file
`answers`, one to a line, and it uses TLS and asks for a certificate if there is a `server.pem`.
"""

import gzip
import json
import ssl
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from opentelemetry.proto.collector.profiles.v1development import (  # type: ignore
    profiles_service_pb2 as service,
)


def plain(value: Any) -> Any:
    return getattr(value, value.WhichOneof("value"))


def check_tables(dictionary: Any) -> None:
    """The protocol wants an empty first entry in each table, and no entry twice."""
    assert dictionary.string_table[0] == ""
    assert len(set(dictionary.string_table)) == len(dictionary.string_table)
    for name in ["mapping", "location", "function", "attribute", "stack"]:
        entries = [it.SerializeToString() for it in getattr(dictionary, f"{name}_table")]
        assert entries[0] == b"" and len(set(entries)) == len(entries), name


def decode(body: bytes) -> list[dict[str, Any]]:
    request = service.ExportProfilesServiceRequest.FromString(body)
    size = request.ByteSize()
    request.DiscardUnknownFields()
    assert request.ByteSize() == size, "the request has fields that the protocol lacks"
    tables = request.dictionary
    check_tables(tables)
    text = tables.string_table

    def attributes(indexes: Any) -> dict[str, Any]:
        entries = [tables.attribute_table[it] for it in indexes]
        return {text[it.key_strindex]: plain(it.value) for it in entries}

    def frames(location: Any) -> list[dict[str, Any]]:
        mapping = tables.mapping_table[location.mapping_index]
        shared = attributes([*location.attribute_indices, *mapping.attribute_indices])
        functions = [(tables.function_table[it.function_index], it.line) for it in location.lines]
        return [
            {"function": text[it.name_strindex], "file": text[it.filename_strindex], "line": line, **shared}
            for it, line in functions
        ]

    locations = [frames(it) for it in tables.location_table]

    def describe(sample: Any) -> dict[str, Any]:
        stack = tables.stack_table[sample.stack_index].location_indices
        return {
            "value": sum(sample.values),
            "frames": [frame for it in stack for frame in locations[it]],
            **attributes(sample.attribute_indices),
        }

    return [
        {
            "id": profile.profile_id.hex(),
            "type": text[profile.sample_type.type_strindex],
            "unit": text[profile.sample_type.unit_strindex],
            "start_ns": profile.time_unix_nano,
            "duration_ns": profile.duration_nano,
            "samples": [describe(it) for it in profile.samples],
            **{it.key: plain(it.value) for it in resource.resource.attributes},
        }
        for resource in request.resource_profiles
        for scope in resource.scope_profiles
        for profile in scope.profiles
    ]


def next_answer() -> list[str]:
    file = Path("answers")
    first, _, rest = (file.read_text() if file.exists() else "").partition("\n")
    if first:
        file.write_text(rest)
    return first.split() or ["200"]


cut_bodies: set[bytes] = set()


class Backend(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        # An answer is a status, and then the seconds of `Retry-After` or the profiles to reject.
        # With `cut`, this request never gets one.
        status, *more = ["cut"] if body in cut_bodies else next_answer()
        if status == "cut":
            cut_bodies.add(body)
            return
        entry = {
            "status": status,
            "time": time.monotonic(),
            "path": self.path,
            "bytes": len(body),
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "profiles": decode(body),
        }
        with open("requests", "ab", buffering=0) as requests:
            requests.write(f"{json.dumps(entry)}\n".encode())
        if status == "none":
            time.sleep(600)
            return
        answer = service.ExportProfilesServiceResponse()
        self.send_response(int(status))
        if more and status == "200":
            answer.partial_success.rejected_profiles = int(more[0])
            answer.partial_success.error_message = f"too old for {self.headers['Authorization']}"
        elif more:
            self.send_header("Retry-After", more[0])
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", str(answer.ByteSize()))
        self.end_headers()
        self.wfile.write(answer.SerializeToString())


def serve() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 4318), Backend)
    if Path("server.pem").exists():
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="authority.pem")
        context.load_cert_chain("server.pem", "server.key")
        context.verify_mode = ssl.CERT_REQUIRED
        server.socket = context.wrap_socket(server.socket, server_side=True)
    print("ready", flush=True)
    server.serve_forever()


if len(sys.argv) > 1:
    json.dump({"profiles": decode(Path(sys.argv[1]).read_bytes())}, sys.stdout)
else:
    serve()
