"""Python scenes with a known answer. The arguments are a scene and the library of native_calls.c."""

import asyncio
import ctypes
import json
import os
import sys
import threading
import time

scene = sys.argv[1]
native = ctypes.CDLL(sys.argv[2])
holding_gil = ctypes.PyDLL(sys.argv[2])
CALLBACK = ctypes.CFUNCTYPE(None)


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def traceback():
    """Prints the caller's frames as the interpreter sees them, and returns a time to sleep."""
    frames, frame = [], sys._getframe(1)
    while frame:
        code = frame.f_code
        frames.append([getattr(code, "co_qualname", code.co_name), code.co_filename, frame.f_lineno])
        frame = frame.f_back
    say("stack", json.dumps({"tid": threading.get_native_id(), "frames": frames}))
    return 1000


class Shop:
    def __init__(self):
        def größe_計算():
            time.sleep(traceback())

        [
            größe_計算()
            for _ in range(1)
        ]


def in_generator():
    def inner():
        yield time.sleep(traceback())

    def outer():
        yield from inner()

    list(outer())


def in_asyncio():
    async def query():
        await asyncio.sleep(0)
        time.sleep(traceback())

    async def handler():
        await query()

    asyncio.run(handler())


def in_callback():
    def called_back():
        sorted([1], key=lambda _: time.sleep(traceback()))

    native.call_back(CALLBACK(called_back))


def in_recursion(depth=300):
    return in_recursion(depth - 1) if depth else time.sleep(traceback())


def park_threads():
    for target in (Shop, in_generator, in_asyncio, in_callback, in_recursion):
        threading.Thread(target=target, daemon=True).start()
    time.sleep(0.3)


def points():
    park_threads()
    say("ready")
    sys.stdin.readline()


def crash():
    park_threads()
    native.write_to_null(traceback())


def heavy():
    total = 0
    for i in range(30000):
        total += i * i


def light():
    total = 0
    for i in range(10000):
        total += i * i


def called_back():
    light()


def split():
    """Prints the CPU time of each part by the thread's own clock."""
    callback = CALLBACK(called_back)
    parts = {"heavy": heavy, "call_back": lambda: native.call_back(callback), "spin": lambda: native.spin(500)}
    times = dict.fromkeys(parts, 0.0)
    while sum(times.values()) < 0.8:
        for name, part in parts.items():
            start = time.thread_time()
            part()
            times[name] += time.thread_time() - start
    say("times", json.dumps(times))


def fork():
    if os.fork() == 0:
        split()
        os._exit(0)
    os.wait()


def reuse():
    """Each round's code objects and strings take the addresses of the round before."""
    addresses = set()
    for number in range(100, 300):
        source = f"def inner_{number}():\n    spin(2000)\ndef outer_{number}():\n    inner_{number}()\n"
        names = {"spin": native.spin, "__builtins__": {}}
        exec(compile(source, f"made_{number}.py", "exec"), names)
        addresses.add(id(names[f"inner_{number}"].__code__))
        names[f"outer_{number}"]()
        names.clear()
    say("addresses", len(addresses))


def hog():
    say("holder", threading.get_native_id())
    for _ in range(5):
        holding_gil.spin(100000)


def gil():
    holder = threading.Thread(target=hog)
    holder.start()
    while holder.is_alive():
        time.sleep(0.001)


def overflow():
    native.descend(ctypes.c_long(2000))
    native.descend(ctypes.c_long(traceback() * -1))


def endless(depth=5000):
    return endless(depth - 1) if depth else native.spin(100000)


sys.setrecursionlimit(10000)
globals()[scene]()
