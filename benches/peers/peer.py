"""Times one way to write the bounds in PyTorch or JAX, for `scripts/peers`.

Usage: peer.py NAME forward|backward INPUTS.npz RESULTS.npz. Prints seconds and peak bytes as JSON.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from formula import bounds

ARGUMENTS = ("lower", "upper", "weight", "bias")
SECONDS = 3.0
LEAST_RUNS = 3

Step = Callable[[], Sequence[Any]]


def torch_step(arrays: Sequence[Any], backward: bool, compiled: bool) -> Step:
    import torch

    tensors = [torch.tensor(array, requires_grad=backward) for array in arrays]

    def eager(arguments: Sequence[Any]) -> list[Any]:
        return bounds(torch.logsumexp, arguments)

    forward = torch.compile(eager) if compiled else eager

    def step() -> list[Any]:
        ends = forward(tensors)
        gradients = torch.autograd.grad(ends[0].sum() + ends[1].sum(), tensors) if backward else ()
        return [result.detach() for result in (*ends, *gradients)]

    return step


def jax_step(arrays: Sequence[Any], backward: bool) -> Step:
    import jax

    def loss(arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        ends = bounds(jax.nn.logsumexp, arguments)
        return ends[0].sum() + ends[1].sum(), ends

    def results(arguments: Sequence[Any]) -> list[Any]:
        if not backward:
            return loss(arguments)[1]
        gradients, ends = jax.grad(loss, has_aux=True)(arguments)
        return [*ends, *gradients]

    compiled, placed = jax.jit(results), jax.device_put(list(arrays))
    return lambda: jax.block_until_ready(compiled(placed))


def best_seconds(step: Step) -> float:
    times: list[float] = []
    while len(times) < LEAST_RUNS or sum(times) < SECONDS:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_bytes() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024.0 * float(line.split()[1]) for line in lines if line.startswith("VmHWM:"))


def main() -> None:
    name, mode, inputs, results = sys.argv[1:]
    stored = np.load(inputs)
    arrays, backward = [stored[argument] for argument in ARGUMENTS], mode == "backward"
    if name == "jax.jit":
        step = jax_step(arrays, backward)
    else:
        step = torch_step(arrays, backward, compiled=name == "torch.compile")
    # The first call compiles, so its time and its memory are left out.
    np.savez(results, *(np.ascontiguousarray(result) for result in step()))
    Path("/proc/self/clear_refs").write_text("5")
    print(json.dumps({"seconds": best_seconds(step), "peak_bytes": peak_bytes()}))


if __name__ == "__main__":
    main()
