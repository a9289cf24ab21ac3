"""Patterns that compilers recognise and fuse."""

from __future__ import annotations

from ..declare import Family
from ..draft import Draft
from ..values import Value

# Layers as models often spell them out.
spelled = Family("block", ranks=range(1, 5), least=2)
spelled("block.gelu", lambda d, x: f"{x} * 0.5 * (1 + torch.erf({x} / {d.pick(1.4142135623730951, 1.5)}))")
spelled("block.swish", lambda d, x: f"{x} * torch.sigmoid({d.pick(1.702, 1)} * {x})")
spelled("block.rms_norm", lambda d, x: f"{x} * torch.rsqrt({x}.pow(2).mean({d.pick(-1, 0)}, True) + 1e-3)")
spelled("block.residual", lambda d, x: f"{x} + F.linear({x}, {d.weight(x.shape[-1], x.shape[-1])}).tanh()")
spelled("block.log_sum", lambda d, x: f"{x}.abs().sum({d.axis(x)}, {d.flag()}).log()")
spelled("block.twins", lambda d, x: f"{x}.cumsum(0) - {x}.cumsum(-1) * {x}.softmax(0) + {x}.softmax(-1)")


@spelled.rule("block.layer_norm")
def _layer_norm(d: Draft, x: Value) -> str:
    axis = d.pick(-1, 0)
    centred = d.let(f"{x} - {x}.mean({axis}, keepdim=True)")
    deviation = d.let(f"torch.sqrt({centred}.pow(2).mean({axis}, keepdim=True) + {d.pick(1e-5, 0.1)})")
    return f"{centred} / {deviation} * {d.weight(x.shape[-1])} + {d.weight(x.shape[-1])}"


def _chain(*stages: str) -> list[list[str]]:
    return [[key.replace("F.", "nn.functional.") for key in stage.split()] for stage in stages]


_ACTIVATIONS = "F.relu F.gelu F.silu F.relu6 F.leaky_relu F.hardswish sigmoid tanh"

# Each stage takes the result of the one before. They are ordinary steps, so shrinking takes a block apart.
BLOCKS = [
    _chain("nn.Conv2d F.conv2d", "nn.BatchNorm2d nn.GroupNorm", _ACTIVATIONS),
    _chain("nn.Conv1d", "nn.BatchNorm1d", _ACTIVATIONS, "F.max_pool1d F.avg_pool1d"),
    _chain("nn.Conv2d", "add mul", _ACTIVATIONS),
    _chain("F.pad:reflect F.pad", "F.conv2d F.avg_pool2d F.max_pool2d"),
    _chain("matmul:transposed", "mul:scalar div:scalar", "add masked_fill", "softmax:last", "matmul"),
    _chain("F.scaled_dot_product_attention", "nn.Linear", "add", "nn.LayerNorm nn.RMSNorm"),
    _chain("nn.Linear F.linear", _ACTIVATIONS, "nn.Linear", "add", "nn.LayerNorm nn.RMSNorm"),
    _chain("transpose permute", "matmul", "add", _ACTIVATIONS),
    _chain("Tensor.expand", "exp neg add:scalar", "permute reshape", "sum mean amax"),
]

# What real networks are made of.
EVERYDAY = frozenset(
    _chain(
        f"""
        {_ACTIVATIONS} F.conv2d F.conv_transpose2d F.max_pool2d F.avg_pool2d F.pad F.interpolate:nearest
        F.linear matmul nn.BatchNorm2d F.layer_norm softmax log_softmax add sub mul div neg exp log sqrt abs
        erf pow:scalar reciprocal maximum minimum clamp where sum mean amax transpose reshape Tensor.expand
        cat narrow index_select
        """
    )[0]
)
