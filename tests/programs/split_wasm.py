"""Spends three quarters of its CPU time in the Wasm function `heavy` and one quarter in `light`, by
its own clock. An argument names Wasmtime's profiler."""

import sys
import time

import wasmtime

LOOP = """(func ${0} (export "{0}") (param $left i32)
    (loop (br_if 0 (local.tee $left (i32.sub (local.get $left) (i32.const {1}))))))"""

config = wasmtime.Config()
for profiler in sys.argv[1:]:
    config.profiler = profiler
store = wasmtime.Store(wasmtime.Engine(config))
module = wasmtime.Module(store.engine, f"(module {LOOP.format('heavy', 1)} {LOOP.format('light', 2)})")
exports = wasmtime.Instance(store, module, []).exports(store)
for name, seconds in [("heavy", 0.75), ("light", 0.25)]:
    end = time.process_time() + seconds
    while time.process_time() < end:
        exports[name](store, 10_000_000)
