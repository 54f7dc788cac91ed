"""The bounds as a user of PyTorch or JAX would write them."""

import math
from collections.abc import Callable, Sequence
from typing import Any


def bounds(logsumexp: Callable[[Any, int], Any], arguments: Sequence[Any]) -> list[Any]:
    """The formula of the composed candle peer: all scaling is done on the small tensors."""
    lower, upper, weight, bias = arguments
    ln2 = math.log(2)
    centre = ((lower + upper) * (ln2 / 2))[:, None]
    radius = ((upper - lower) * (ln2 / 2))[:, None]
    middle = centre * weight + bias * ln2
    spread = radius * abs(weight)
    return [logsumexp(middle - spread, 2) / ln2, logsumexp(middle + spread, 2) / ln2]
