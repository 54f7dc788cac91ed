"""The bounds and their gradients as autotuned Triton kernels: the strongest peer.

They take the fastest form, with no shift, so unlike the op they overflow once a term passes 127.
Every size must be a multiple of 128.
"""

# Triton reads a kernel's annotations, and its decorators have none of their own.
# mypy: allow-untyped-decorators, disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl

SIZES = ["BATCH", "INPUTS", "OUTPUTS"]


def tiles(*choices: tuple[int, int, int]) -> list[Any]:
    return [
        triton.Config({"ROWS": rows, "COLUMNS": columns}, num_warps=warps)
        for rows, columns, warps in choices
    ]


@triton.autotune(
    tiles((16, 32, 1), (16, 32, 2), (32, 32, 2), (32, 32, 4), (64, 32, 4), (64, 64, 4)), SIZES
)
@triton.jit
def forward_kernel(
    lower,
    upper,
    weight,
    bias,
    y,
    BATCH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program has a tile of samples by outputs. The four operands come transposed."""
    sample = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    output = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    low = tl.zeros((ROWS, COLUMNS), tl.float32)
    high = tl.zeros((ROWS, COLUMNS), tl.float32)
    for i in tl.range(0, INPUTS, loop_unroll_factor=4):
        x_low, x_high = tl.load(lower + i * BATCH + sample), tl.load(upper + i * BATCH + sample)
        w = tl.load(weight + i * OUTPUTS + output)
        middle = (x_low + x_high) * 0.5 * w + tl.load(bias + i * OUTPUTS + output)
        spread = (x_high - x_low) * 0.5 * tl.abs(w)
        low += tl.exp2(middle - spread)
        high += tl.exp2(middle + spread)
    tl.store(y + sample * OUTPUTS + output, tl.log2(low))
    tl.store(y + (BATCH + sample) * OUTPUTS + output, tl.log2(high))


@triton.autotune(
    tiles((16, 128, 4), (16, 32, 1), (32, 32, 1), (32, 64, 2), (32, 128, 4)),
    SIZES,
    reset_to_zero=["grad_weight", "grad_bias"],
)
@triton.jit
def backward_kernel(
    lower,
    upper,
    weight,
    bias,
    gains,
    grad_x,
    grad_weight,
    grad_bias,
    BATCH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program has a tile of samples by inputs. `gains` is [2, outputs, batch]."""
    sample = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at = sample[:, None] * INPUTS + column[None, :]
    x_low, x_high = tl.load(lower + at), tl.load(upper + at)
    centre, radius = (x_low + x_high) * 0.5, (x_high - x_low) * 0.5
    grad_centre = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_radius = tl.zeros((ROWS, COLUMNS), tl.float32)
    for output in range(OUTPUTS):
        row = output * INPUTS + column
        w = tl.load(weight + row)[None, :]
        middle, spread = centre * w + tl.load(bias + row)[None, :], radius * tl.abs(w)
        gain_low = tl.load(gains + output * BATCH + sample)[:, None]
        gain_high = tl.load(gains + (OUTPUTS + output) * BATCH + sample)[:, None]
        low, high = tl.exp2(middle - spread) * gain_low, tl.exp2(middle + spread) * gain_high
        both, gap = low + high, high - low
        grad_centre += both * w
        grad_radius += gap * tl.abs(w)
        to_weight = both * centre + tl.where(w > 0, 1.0, -1.0) * gap * radius
        tl.atomic_add(grad_weight + row, tl.sum(to_weight, 0), sem="relaxed")
        tl.atomic_add(grad_bias + row, tl.sum(both, 0), sem="relaxed")
    tl.store(grad_x + at, (grad_centre - grad_radius) * 0.5)
    tl.store(grad_x + BATCH * INPUTS + at, (grad_centre + grad_radius) * 0.5)


def results(arguments: list[Any], backward: bool) -> list[Any]:
    """The bounds and, with `backward`, the gradients of their sum."""
    lower, _, weight, _ = arguments
    (batch, inputs), outputs = lower.shape, len(weight)

    def grid(columns: int) -> Any:
        return lambda tile: (batch // tile["ROWS"], columns // tile["COLUMNS"])

    y = lower.new_empty(2, batch, outputs)
    transposed = [argument.t().contiguous() for argument in arguments]
    forward_kernel[grid(outputs)](*transposed, y, batch, inputs, outputs)
    del transposed
    if not backward:
        return [*y]
    gains = (-y).exp2().transpose(1, 2).contiguous()
    grad_x = lower.new_empty(2, batch, inputs)
    grad_weight, grad_bias = torch.zeros_like(weight), torch.zeros_like(weight)
    gradients = (grad_x, grad_weight, grad_bias)
    backward_kernel[grid(inputs)](*arguments, gains, *gradients, batch, inputs, outputs)
    return [*y, *grad_x, grad_weight, grad_bias]


def forget_tuning() -> None:
    """Keeps the compiled kernels, but makes the next call time them again."""
    forward_kernel.cache.clear()
    backward_kernel.cache.clear()
