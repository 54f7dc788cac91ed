"""Times one way to write the bounds on a GPU, for `cargo bench --bench gpu -- --peers`.

Usage: gpu_peer.py NAME B CI CO. It compiles, prints a line, and waits for one, so that several can
compile at once and still be timed alone. It then reads the file `inputs` beside itself, writes
`results` there, both as plain f32, and prints its times and peak memory as JSON.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from formula import bounds

SECONDS = 0.1
FEWEST_CALLS = 3
PASSES = (False, True)


class Torch:
    """PyTorch eager, torch.compile or Triton."""

    def __init__(self, name: str, zeros: Sequence[Any]) -> None:
        import torch
        import triton
        import triton_kernels

        self.torch, self.kernels = torch, triton_kernels if name == "Triton" else None
        self.version = triton.__version__ if self.kernels else torch.__version__
        self.forward: Callable[[Sequence[Any]], list[Any]] = self.eager
        if name == "torch.compile":
            self.forward = torch.compile(self.eager, dynamic=False)
        if name != "PyTorch eager":
            for backward in PASSES:
                self.results(self.place(zeros), backward)
        # The GPU was shared while they were tuned.
        triton_kernels.forget_tuning()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def eager(self, arguments: Sequence[Any]) -> list[Any]:
        return bounds(self.torch.logsumexp, arguments)

    def place(self, arrays: Sequence[Any]) -> list[Any]:
        tracked = self.kernels is None
        return [self.torch.tensor(array, device="cuda", requires_grad=tracked) for array in arrays]

    def results(self, arguments: list[Any], backward: bool) -> list[Any]:
        if self.kernels:
            return list(self.kernels.results(arguments, backward))
        with self.torch.set_grad_enabled(backward):
            ends = self.forward(arguments)
            if not backward:
                return ends
            gradients = self.torch.autograd.grad(ends[0].sum() + ends[1].sum(), arguments)
        return [result.detach() for result in (*ends, *gradients)]

    def wait(self, _: Sequence[Any]) -> None:
        self.torch.cuda.synchronize()

    def download(self, result: Any) -> Any:
        return result.cpu().numpy()

    def peak_bytes(self, arguments: list[Any], backward: bool) -> int:
        self.torch.cuda.reset_peak_memory_stats()
        self.results(arguments, backward)
        return int(self.torch.cuda.max_memory_allocated())


class Jax:
    def __init__(self, zeros: Sequence[Any]) -> None:
        # JAX would take three quarters of the card at its start.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        def forward(arguments: Sequence[Any]) -> list[Any]:
            return bounds(jax.nn.logsumexp, arguments)

        def with_backward(arguments: Sequence[Any]) -> list[Any]:
            ends, pull_back = jax.vjp(forward, arguments)
            return [*ends, *pull_back([jax.numpy.ones_like(end) for end in ends])[0]]

        self.jax, self.version, self.gpu = jax, jax.__version__, jax.devices("gpu")[0]
        placed = self.place(zeros)
        self.compiled = [jax.jit(run).lower(placed).compile() for run in (forward, with_backward)]

    def place(self, arrays: Sequence[Any]) -> list[Any]:
        return [self.jax.device_put(array, self.gpu) for array in arrays]

    def results(self, arguments: list[Any], backward: bool) -> list[Any]:
        return list(self.compiled[backward](arguments))

    def wait(self, results: Sequence[Any]) -> None:
        self.jax.block_until_ready(results)

    def download(self, result: Any) -> Any:
        return np.asarray(result)

    def peak_bytes(self, _: list[Any], backward: bool) -> int:
        """XLA plans every buffer when it compiles."""
        plan = self.compiled[backward].memory_analysis()
        return int(
            plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes
        )


def milliseconds(peer: Torch | Jax, arguments: list[Any], backward: bool) -> float:
    """A call's time on the host's clock, in a loop that waits only at its end."""

    def mean_seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            peer.results(arguments, backward)
        peer.wait(peer.results(arguments, backward))
        return (time.perf_counter() - start) / calls

    mean_seconds(1)
    return 1e3 * mean_seconds(max(FEWEST_CALLS, int(SECONDS / mean_seconds(1))))


def main() -> None:
    # Libraries print too, so the standard output is kept for our two lines.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    name, (batch, inputs, outputs) = sys.argv[1], map(int, sys.argv[2:])
    zeros = [np.zeros((rows, inputs), np.float32) for rows in (batch, batch, outputs, outputs)]
    peer = Jax(zeros) if name == "jax.jit" else Torch(name, zeros)
    print("compiled", file=replies)
    if not sys.stdin.readline():
        return

    folder = Path(__file__).parent
    stacked = np.fromfile(folder / "inputs", np.float32).reshape(-1, inputs)
    arguments = peer.place(np.split(stacked, [batch, 2 * batch, 2 * batch + outputs]))
    with open(folder / "results", "wb") as file:
        file.writelines(peer.download(result).tobytes() for result in peer.results(arguments, True))
    reading = {
        "version": peer.version,
        "milliseconds": [milliseconds(peer, arguments, backward) for backward in PASSES],
        "peak_bytes": [peer.peak_bytes(arguments, backward) for backward in PASSES],
    }
    print(json.dumps(reading), file=replies)


if __name__ == "__main__":
    main()
