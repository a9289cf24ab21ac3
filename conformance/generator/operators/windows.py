"""Convolution, pooling and resampling."""

from __future__ import annotations

from typing import Any

from ..declare import Family
from ..draft import Draft
from ..values import Domain, Value

convolution = Family("convolution")
pooling = Family("pooling")
resampling = Family("resampling", half=False)


def window(d: Draft, x: Value, dilated: bool, pooled: bool = False) -> tuple[tuple[int, ...], dict[str, Any]]:
    """A kernel that fits x, and those of its stride, padding and dilation that are not the default."""
    axes = []
    for size in x.shape[2:]:
        kernel, stride, dilation = d.pick(1, 2, 3, 3), d.pick(1, 1, 2, 3), d.pick(1, 1, 2) if dilated else 1
        padding = d.below(kernel // 2 + 1 if pooled else 3)
        if (kernel - 1) * dilation >= size + (0 if pooled else 2 * padding):
            kernel, dilation = min(kernel, size), 1
            padding = min(padding, kernel // 2)
        axes.append((kernel, stride, padding, dilation))
    kernels, strides, paddings, dilations = zip(*axes, strict=True)
    keywords = {"stride": strides} if pooled or max(strides) > 1 else {}
    keywords |= {"padding": paddings} if any(paddings) else {}
    return kernels, keywords | ({"dilation": dilations} if max(dilations) > 1 else {})


def convolve(d: Draft, x: Value) -> tuple:
    transposed, channels = "transpose" in d.operator.name.lower(), x.shape[1]
    groups = d.pick(1, *(count for count in range(1, 7) if channels % count == 0))
    features = groups * d.integer(1, 3)
    kernel, keywords = window(d, x, dilated=True)
    keywords |= {"groups": groups} if groups > 1 else {}
    if transposed and "padding" in keywords:
        keywords["padding"] = tuple(
            min(padding, (k - 1) // 2) for padding, k in zip(keywords["padding"], kernel, strict=True)
        )
    if transposed and "stride" in keywords:
        keywords["output_padding"] = tuple(d.below(stride) for stride in keywords["stride"])
    if not transposed and "stride" not in keywords and d.one_in(3):
        keywords["padding"] = "same"
    if d.operator.is_layer:
        modes = {} if transposed else d.options(padding_mode=["zeros", "zeros", "replicate", "circular"])
        return channels, features, kernel, keywords | modes | d.options(bias=[False])
    shape = (channels, features // groups) if transposed else (features, channels // groups)
    return x, d.weight(*shape, *kernel), d.maybe_weight(features), keywords


def pool(d: Draft, x: Value) -> tuple:
    return *[x] * (not d.operator.is_layer), *window(d, x, "max" in d.operator.name.lower(), pooled=True)


def adapt(d: Draft, x: Value) -> tuple:
    return *[x] * (not d.operator.is_layer), tuple(d.size() for _ in x.shape[2:])


for n in (1, 2, 3):
    convolution.where(ranks=(n + 2,))(
        f"F.conv{n}d nn.Conv{n}d F.conv_transpose{n}d nn.ConvTranspose{n}d", convolve
    )
    average = pooling.where(ranks=(n + 2,), half=n < 3)
    largest = average.where(exact=True, sharp=True)
    divisors = {"divisor_override": [None, 3]} if n > 1 else {}
    average(f"F.avg_pool{n}d nn.AvgPool{n}d", pool, ceil_mode=[True], count_include_pad=[False], **divisors)
    largest.where(nonfinite=True)(
        f"F.max_pool{n}d nn.MaxPool{n}d", pool, ceil_mode=[True], return_indices=[True]
    )
    average(f"F.adaptive_avg_pool{n}d nn.AdaptiveAvgPool{n}d", adapt)
    largest(f"F.adaptive_max_pool{n}d", adapt)

pooling.where(ranks=(4,), least=2)("F.lp_pool2d", lambda d, x: (x, 2, d.integer(1, 2)), ceil_mode=[True])
pooling.where(ranks=(4,), exact=True)("F.unfold", lambda d, x: (x, *window(d, x, dilated=True)))


@pooling.where(ranks=(4,)).rule("F.fold")
def _fold(d: Draft, x: Value) -> str:
    columns = f"{x}.flatten(2).repeat(1, 2, 1)"
    return f"F.fold({columns}, {(x.shape[2] + 1, x.shape[3])}, {(2, 1)})"


def resize(d: Draft, x: Value) -> tuple:
    mode = d.operator.key.partition(":")[2] or "nearest"
    mode = ("linear", "bilinear", "trilinear")[x.rank - 3] if mode == "linear" else mode
    keywords: dict[str, Any] = {"size": tuple(d.pick(1, 2, 3, 4, 5, 8) for _ in x.shape[2:])}
    if d.flag():
        keywords = {"scale_factor": d.pick(2.0, 1.5, 3.0, *[0.5, 0.75] * (min(x.shape[2:]) > 1))}
    if "linear" in mode or mode == "bicubic":
        keywords |= d.options(align_corners=[True])
    if mode.startswith("bi") and not d.operator.is_layer and d.one_in(4):
        keywords["antialias"] = True
    return *[x] * (not d.operator.is_layer), keywords | {"mode": mode}


spatial = resampling.where(ranks=(3, 4, 5))
spatial.where(exact=True)("F.interpolate:nearest F.interpolate:nearest-exact nn.Upsample", resize)
spatial("F.interpolate:linear F.interpolate:area nn.Upsample:linear", resize)
resampling.where(ranks=(4,))("F.interpolate:bicubic", resize)
resampling.where(ranks=(4,), sharp=True, untied=True)(
    "F.grid_sample",
    lambda d, x: (
        x,
        d.tensor([x.shape[0], d.size(), d.size(), 2], domain=Domain(-1.3, 1.3)),
        {"align_corners": d.flag()},
    ),
    mode=["nearest", "bicubic"],
    padding_mode=["border", "reflection"],
)
