"""Opens a checkpoint of the `train` example as a torch.nn.Module with interval bounds.

    model = load("checkpoint.safetensors")
    logits = model(pixels)                        # pixels are [B, C, H, W] in [0, 1]
    certified = model.certified(pixels, labels, 0.1)

It needs torch and safetensors. Bounds are rounded to nearest, so use `model.double()` to come close
to the crate's outward rounding. Layers always use their running statistics, and dropout is off.
docs/training.md describes the file.
"""

import json
import math
import os
import re
from collections.abc import Mapping

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

Bounds = tuple[Tensor, Tensor]

BATCH_NORM_EPSILON = 1e-5
# A log-sum-exp layer takes as many samples at once as keep its terms under this count.
MOST_TERMS = 1 << 24


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.dim() - 2))


class Layer(nn.Module):
    """A layer whose output rises with each input, unless it overrides `bounds`."""

    def bounds(self, lower: Tensor, upper: Tensor) -> Bounds:
        return self(lower), self(upper)


class Chain(Layer):
    def __init__(self, layers: list[Layer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x

    def bounds(self, lower: Tensor, upper: Tensor) -> Bounds:
        for layer in self.layers:
            assert isinstance(layer, Layer)
            lower, upper = layer.bounds(lower, upper)
        return lower, upper


class Residual(Chain):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)

    def bounds(self, lower: Tensor, upper: Tensor) -> Bounds:
        inner = super().bounds(lower, upper)
        return lower + inner[0], upper + inner[1]


class Normalise(Layer):
    """(x - mean) * scale + shift, for each channel."""

    def __init__(self, mean: Tensor, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.mean, self.scale, self.shift = (nn.Buffer(t) for t in (mean, scale, shift))

    def forward(self, x: Tensor) -> Tensor:
        mean, scale, shift = (per_channel(t, x) for t in (self.mean, self.scale, self.shift))
        return (x - mean) * scale + shift

    def bounds(self, lower: Tensor, upper: Tensor) -> Bounds:
        ends = self(lower), self(upper)
        return torch.minimum(*ends), torch.maximum(*ends)


class Rectifier(Layer):
    """ReLU, or PReLU with a slope for each channel."""

    def __init__(self, slope: Tensor) -> None:
        super().__init__()
        self.slope = nn.Buffer(slope)

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x < 0, x * per_channel(self.slope, x), x)

    def bounds(self, lower: Tensor, upper: Tensor) -> Bounds:
        # With a negative slope, the least value can lie at the kink.
        kink = torch.zeros_like(lower).clamp(lower, upper)
        values = torch.stack([self(lower), self(kink), self(upper)])
        return values.amin(0), values.amax(0)


class Pool(Layer):
    def __init__(self, kind: str, kernel: int, stride: int) -> None:
        super().__init__()
        self.pool = (nn.MaxPool2d if kind == "max" else nn.AvgPool2d)(kernel, stride)

    def forward(self, x: Tensor) -> Tensor:
        pooled: Tensor = self.pool(x)
        return pooled


class Weighted(Layer):
    """A dense layer or a convolution, as the weight's rank says."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(len(weight)) if bias is None else bias)
        self.stride, self.padding = stride, (weight.shape[-1] - 1) // 2


class Affine(Weighted):
    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        if weight.dim() == 2:
            return functional.linear(x.flatten(1), weight)
        if weight.dim() == 3:
            return functional.conv1d(x.flatten(2), weight, None, self.stride, self.padding)
        return functional.conv2d(x, weight, None, self.stride, self.padding)

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x, self.weight)
        return y + per_channel(self.bias, y)

    def bounds(self, lower: Tensor, upper: Tensor) -> Bounds:
        centre = self((upper + lower) / 2)
        radius = self.product((upper - lower) / 2, self.weight.abs())
        return centre - radius, centre + radius


class LogSumExp(Weighted):
    """log2 of the sum of 2^(weight * x + bias). Padding is zeros, which still add their bias."""

    def taps(self, x: Tensor) -> Tensor:
        """[B, 1, inputs, positions]."""
        if self.weight.dim() == 2:
            return x.flatten(1)[:, None, :, None]
        return functional.unfold(x, self.weight.shape[-1], 1, self.padding, self.stride)[:, None]

    def reduce(self, for_positive: Tensor, for_negative: Tensor) -> Tensor:
        """Each term takes its input from the argument that matches its weight's sign."""
        weight, bias = self.weight.flatten(1)[..., None], self.bias.flatten(1)[..., None]
        samples = max(1, MOST_TERMS // (weight.numel() * self.taps(for_positive[:1]).shape[-1]))
        parts = []
        for positive, negative in zip(for_positive.split(samples), for_negative.split(samples)):
            terms = (
                weight * torch.where(weight > 0, self.taps(positive), self.taps(negative)) + bias
            )
            parts.append((terms * math.log(2)).logsumexp(2) / math.log(2))
        if self.weight.dim() == 2:
            return torch.cat(parts).squeeze(2)
        rows = (for_positive.shape[2] + 2 * self.padding - self.weight.shape[2]) // self.stride + 1
        return torch.cat(parts).reshape(len(for_positive), len(weight), rows, -1)

    def forward(self, x: Tensor) -> Tensor:
        return self.reduce(x, x)

    def bounds(self, lower: Tensor, upper: Tensor) -> Bounds:
        return self.reduce(lower, upper), self.reduce(upper, lower)


class Classifier(Chain):
    """Pixels to logits. `bounds` gives the logits' bounds; `worst_case_logits` is tighter."""

    def __init__(self, body: Chain, head: Affine) -> None:
        super().__init__([body, head])

    def worst_case_logits(self, lower: Tensor, upper: Tensor, labels: Tensor) -> Tensor:
        """[B, K]: an upper bound over the box on logit[k] - logit[label]."""
        body, head = self.layers
        assert isinstance(body, Chain) and isinstance(head, Affine)
        lower, upper = (end.flatten(1) for end in body.bounds(lower, upper))
        logits: Tensor = head((upper + lower) / 2)
        distances = (head.weight - head.weight[labels][:, None]).abs()
        spread = (distances @ ((upper - lower) / 2)[..., None]).squeeze(2)
        return logits - logits.gather(1, labels[:, None]) + spread

    def certified(self, pixels: Tensor, labels: Tensor, epsilon: float) -> Tensor:
        """[B] of bool: whether the label wins at every image within epsilon of each sample."""
        lower, upper = (pixels - epsilon).clamp(0, 1), (pixels + epsilon).clamp(0, 1)
        worst = self.worst_case_logits(lower, upper, labels)
        return worst.scatter(1, labels[:, None], -1.0).amax(1) < 0


def split_layers(text: str) -> list[str]:
    """Splits at the commas that lie outside brackets."""
    layers: list[str] = []
    for part in text.split(","):
        if layers and layers[-1].count("(") > layers[-1].count(")"):
            layers[-1] += "," + part
        else:
            layers.append(part)
    return layers


def make_layers(text: str, tensors: Mapping[str, Tensor], prefix: str = "") -> list[Layer]:
    return [
        make_layer(layer, tensors, f"{prefix}{number}.")
        for number, layer in enumerate(split_layers(text))
    ]


def make_layer(text: str, tensors: Mapping[str, Tensor], prefix: str) -> Layer:
    own = {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
    if text.startswith("res("):
        return Residual(make_layers(text[4:-1], tensors, prefix))
    if found := re.fullmatch(r"\d+(?:c\d+s(\d+))?", text):
        centring = Normalise(own["running_mean"], torch.ones(1), torch.zeros(1))
        return Chain([LogSumExp(own["weight"], own["bias"], int(found[1] or 1)), centring])
    if found := re.fullmatch(r"linear\d+|conv(?:1d_)?\d+k\d+s(\d+)", text):
        return Affine(own["weight"], own.get("bias"), int(found[1] or 1))
    if text in ("bn", "norm"):
        scale = own.get("weight", 1.0) * (own["running_var"].double() + BATCH_NORM_EPSILON).rsqrt()
        return Normalise(own["running_mean"], scale.float(), own["bias"])
    if text in ("relu", "prelu"):
        return Rectifier(own.get("weight", torch.zeros(1)))
    if found := re.fullmatch(r"(max|avg)(\d+)s(\d+)", text):
        return Pool(found[1], int(found[2]), int(found[3]))
    if text.startswith("drop"):
        return Chain([])
    raise ValueError(f"a layer is {text!r}, expected one that this file knows: update it")


def load(path: str | os.PathLike[str]) -> Classifier:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        tensors = {name: file.get_tensor(name) for name in file.keys()}
    if metadata.get("version") not in ("1", "2"):
        raise ValueError(f"{path} has the version {metadata.get('version')!r}, expected 1 or 2")
    settings = json.loads(metadata["settings"])
    data = settings["data"]
    mean, deviation = torch.tensor(data.get("channels", [[data["mean"], data["deviation"]]])).T
    standardise = Normalise(mean, 1 / deviation, torch.zeros(1))
    body = Chain([standardise, *make_layers(settings["layers"], tensors)])
    return Classifier(body, Affine(tensors["head.weight"], tensors["head.bias"]))
