#!/usr/bin/env python3
"""Asks the driver about the edge cases that the emulator imitates, and prints an answer a line.

With a file of answers, such as h100.txt, it compares instead and fails on any difference.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t
from pathlib import Path

from driver import call, compile_cubin, create, launch, open_device, query, status

Answers = Iterator[tuple[str, str]]
KERNELS = ["plain", "bounded", "static_shared", "many_registers"]
ATTRIBUTES = {
    "threads of a block": 1,
    "shared bytes of a block": 8,
    "registers of a block": 12,
    "threads of an SM": 39,
    "shared bytes of an SM": 81,
    "shared bytes of a block, opted in": 97,
    "blocks of an SM": 106,
}
MAX_THREADS, STATIC_SHARED, REGISTERS, MAX_DYNAMIC_SHARED = 0, 1, 4, 8
NON_BLOCKING, LEGACY_STREAM = 1, 1
THREAD_LOCAL_MODE, RELAXED_MODE = 1, 2

# The emulator refuses these on purpose. A graph would use a copy's host address at each replay, and
# a blocking fill runs at once instead of being captured.
STRICTER = {
    "in a relaxed capture, upload",
    "in a relaxed capture, download",
    "in a thread-local capture, upload",
    "in a thread-local capture, download",
    "in a thread-local capture, fill, blocking",
}


def ptx(version: str, arch: int) -> bytes:
    return (
        f".version {version}\n.target sm_{arch}\n.address_size 64\n.entry k() {{ ret; }}".encode()
    )


def function(module: int, name: str) -> int:
    return create("cuModuleGetFunction", module, name.encode())


def modules(module: int) -> Answers:
    for name, image in {
        "a cubin of another generation": compile_cubin(86),
        "older PTX": ptx("7.1", 75),
        "PTX for a later GPU": ptx("8.7", 120),
        "PTX of a later release": ptx("9.2", 90),
        "text that is not PTX": b"not PTX",
    }.items():
        yield f"load {name}", status("cuModuleLoadData", byref(c_size_t()), image)
    yield "look up an absent kernel", query("cuModuleGetFunction", module, b"absent")


def occupancy(module: int) -> Answers:
    def blocks(kernel: int, threads: int, shared_bytes: int) -> str:
        name = "cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags"
        return query(name, kernel, threads, shared_bytes, 0)

    for name in KERNELS:
        kernel = function(module, name)
        attributes = [MAX_THREADS, STATIC_SHARED, REGISTERS, MAX_DYNAMIC_SHARED]
        values = [query("cuFuncGetAttribute", attribute, kernel) for attribute in attributes]
        yield f"{name}, threads, shared bytes, registers and dynamic limit", " ".join(values)
        sizes = [0, 1, 32, 96, 128, 160, 256, 384, 1024, 1025]
        yield f"{name}, occupancy by threads", " ".join(blocks(kernel, n, 0) for n in sizes)
        sizes = [1, 6272, 6273, 13568, 13569, 28160, 28161, 48 << 10, 49 << 10, 100 << 10]
        yield f"{name}, occupancy by shared bytes", " ".join(blocks(kernel, 32, n) for n in sizes)
        limit = (227 << 10) - int(values[1])
        allow = [
            status("cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED, limit + n) for n in (1, 0)
        ]
        yield f"{name}, allow a byte too many and then the most", " ".join(allow)
        sizes = [49 << 10, 100 << 10, limit, limit + 1]
        yield f"{name}, occupancy once allowed", " ".join(blocks(kernel, 32, n) for n in sizes)


def launches(module: int, stream: int) -> Answers:
    plain, bounded, _, many_registers = (function(module, name) for name in KERNELS)
    yield "launch no blocks", launch(plain, stream, blocks=0)
    yield "launch 2^31 blocks", launch(plain, stream, blocks=1 << 31)
    yield "launch 1025 threads", launch(plain, stream, threads=1025)
    yield "launch past the launch bounds", launch(bounded, stream, threads=129)
    yield "launch past the registers", launch(many_registers, stream, threads=1024)
    yield "launch with 48 KB", launch(plain, stream, shared_bytes=48 << 10)
    yield "launch with 49 KB", launch(plain, stream, shared_bytes=49 << 10)
    yield "wait after refused launches", status("cuStreamSynchronize", stream)


def memory(stream: int) -> Answers:
    yield "allocate nothing in a stream", query("cuMemAllocAsync", 0, stream)
    yield "allocate nothing", query("cuMemAlloc_v2", 0)
    yield "free null in a stream", status("cuMemFreeAsync", 0, stream)
    yield "free null", status("cuMemFree_v2", 0)
    yield "fill nothing at null", status("cuMemsetD8Async", 0, 0, 0, stream)
    yield "copy nothing at null", status("cuMemcpyDtoDAsync_v2", 0, 0, 0, stream)
    addresses = [create("cuMemAllocAsync", size, stream) for size in (1, 3, 257, 1000)]
    yield "allocations are aligned to 256", str(all(address % 256 == 0 for address in addresses))


def captures(module: int, cubin: bytes, stream: int) -> Answers:
    kernel, outside = function(module, "plain"), create("cuMemAllocAsync", 64, stream)
    other, host = create("cuStreamCreate", NON_BLOCKING), ctypes.create_string_buffer(64)
    earlier, inner = create("cuEventCreate", 0), create("cuEventCreate", 0)
    call("cuMemsetD8Async", outside, 0, 64, stream)
    call("cuEventRecord", earlier, stream)
    call("cuStreamSynchronize", stream)

    def load_and_launch() -> str:
        return launch(function(create("cuModuleLoadData", cubin), "static_shared"), stream)

    def record_and(action: str) -> str:
        call("cuEventRecord", inner, stream)
        return status(action, inner)

    actions: dict[str, Callable[[], str]] = {
        "launch": lambda: launch(kernel, stream),
        "launch no blocks": lambda: launch(kernel, stream, blocks=0),
        "load a module and launch": load_and_launch,
        "set an attribute": lambda: status("cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED, 1024),
        "allocate nothing": lambda: query("cuMemAllocAsync", 0, stream),
        "allocate and free": lambda: status(
            "cuMemFreeAsync", create("cuMemAllocAsync", 64, stream), stream
        ),
        "allocate, blocking": lambda: status("cuMemAlloc_v2", byref(c_size_t()), 64),
        "free null": lambda: status("cuMemFreeAsync", 0, stream),
        "upload": lambda: status("cuMemcpyHtoDAsync_v2", outside, host, 64, stream),
        "download": lambda: status("cuMemcpyDtoHAsync_v2", host, outside, 64, stream),
        "fill, blocking": lambda: status("cuMemsetD8_v2", outside, 0, 64),
        "wait for the stream": lambda: status("cuStreamSynchronize", stream),
        "wait for another stream": lambda: status("cuStreamSynchronize", other),
        "wait for the context": lambda: status("cuCtxSynchronize"),
        "depend on an earlier event": lambda: status("cuStreamWaitEvent", stream, earlier, 0),
        "query an earlier event": lambda: status("cuEventQuery", earlier),
        "query a captured event": lambda: record_and("cuEventQuery"),
        "wait for a captured event": lambda: record_and("cuEventSynchronize"),
        "begin again": lambda: status("cuStreamBeginCapture_v2", stream, RELAXED_MODE),
        "free earlier memory": lambda: status("cuMemFreeAsync", outside, stream),
    }
    for mode_name, mode in {"relaxed": RELAXED_MODE, "thread-local": THREAD_LOCAL_MODE}.items():
        for name, action in actions.items():
            call("cuStreamBeginCapture_v2", stream, mode)
            try:
                answer = action()
            except RuntimeError as error:
                answer = str(error)
            ending = status("cuStreamEndCapture", stream, byref(c_size_t()))
            yield f"in a {mode_name} capture, {name}", f"{answer}, then {ending}"
    yield (
        "capture the legacy stream",
        status("cuStreamBeginCapture_v2", LEGACY_STREAM, RELAXED_MODE),
    )
    yield "end no capture", status("cuStreamEndCapture", stream, byref(c_size_t()))


def replays(stream: int) -> Answers:
    for name, flags in {"plain": 0, "auto-free": 1}.items():
        graph = c_size_t()
        call("cuStreamBeginCapture_v2", stream, RELAXED_MODE)
        create("cuMemAllocAsync", 64, stream)
        call("cuStreamEndCapture", stream, byref(graph))
        executable = create("cuGraphInstantiateWithFlags", graph, flags)
        twice = [status("cuGraphLaunch", executable, stream) for _ in range(2)]
        yield f"replay twice a graph that keeps its memory, {name}", " ".join(twice)


def answers() -> Answers:
    ordinal, cubin = open_device(), compile_cubin(90)
    for name, attribute in ATTRIBUTES.items():
        yield name, query("cuDeviceGetAttribute", attribute, ordinal)
    stream = create("cuStreamCreate", NON_BLOCKING)
    yield from modules(create("cuModuleLoadData", cubin))
    yield from occupancy(create("cuModuleLoadData", cubin))
    yield from launches(create("cuModuleLoadData", cubin), stream)
    yield from memory(stream)
    yield from replays(stream)
    yield from captures(create("cuModuleLoadData", cubin), cubin, stream)


def main() -> int:
    if len(sys.argv) < 2:
        for question, answer in answers():
            print(f"{question}: {answer}", flush=True)
        return 0
    lines = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()
    recorded = dict(line.split(": ", 1) for line in lines if not line.startswith("#"))
    found = dict(answers())
    wrong = [q for q in recorded | found if (recorded.get(q) != found.get(q)) != (q in STRICTER)]
    for question in wrong:
        print(f"{question}: {found.get(question)}; recorded: {recorded.get(question)}")
    print(f"{len(found)} answers, of which {len(wrong)} are not as expected")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
