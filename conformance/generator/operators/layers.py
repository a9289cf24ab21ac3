"""Normalisation, attention and recurrent layers."""

from __future__ import annotations

from ..declare import Family
from ..draft import Draft
from ..values import POSITIVE, Value

norm = Family("normalization", ranks=range(1, 6), least=2)
channels = norm.where(ranks=range(2, 6))
spatial = norm.where(ranks=range(3, 6))
EPSILONS = [1e-3, 0.1]


def trailing(d: Draft, x: Value) -> tuple[int, ...]:
    return x.shape[-d.pick(1, 1, 2) :]


def groups(d: Draft, x: Value) -> int:
    return d.pick(*(count for count in range(1, 7) if x.shape[1] % count == 0))


def affine(d: Draft, *shape: int) -> dict:
    weight = d.maybe_weight(*shape)
    return {"weight": weight, "bias": d.maybe_weight(*shape)} if weight else {}


norm("F.layer_norm", lambda d, x: (x, (shape := trailing(d, x)), affine(d, *shape)), eps=EPSILONS)
norm("F.rms_norm", lambda d, x: (x, (shape := trailing(d, x)), d.maybe_weight(*shape), d.pick(1e-6, 0.1)))
norm("nn.LayerNorm", lambda d, x: (trailing(d, x),), eps=EPSILONS, bias=[False])
norm("nn.RMSNorm", lambda d, x: (trailing(d, x), d.pick(1e-6, 0.1)))
norm.where(sharp=True)("F.normalize", lambda d, x: (x, d.pick(2.0, 1.0), d.axis(x)))
norm("F.cosine_similarity", lambda d, x: (x, d.like(x), d.axis(x)))
spatial("F.group_norm", lambda d, x: (x, groups(d, x), affine(d, x.shape[1])), eps=EPSILONS)
spatial("nn.GroupNorm", lambda d, x: (groups(d, x), x.shape[1]), eps=EPSILONS)
spatial("F.instance_norm", lambda d, x: (x, affine(d, x.shape[1])), eps=EPSILONS)
spatial.where(half=False)("F.local_response_norm", lambda d, x: (x, d.integer(1, 3)), alpha=[0.5], k=[2.0])
for n, ranks in ((1, (2, 3)), (2, (4,)), (3, (5,))):
    norm.where(ranks=ranks)(f"nn.BatchNorm{n}d", lambda d, x: (x.shape[1],), eps=EPSILONS, momentum=[0.3])
    norm.where(ranks=(n + 2,))(
        f"nn.InstanceNorm{n}d", lambda d, x: (x.shape[1],), affine=[True], track_running_stats=[True]
    )


@channels.rule("F.batch_norm", training=[True], momentum=[0.3], eps=EPSILONS)
def _batch_norm(d: Draft, x: Value) -> tuple:
    return x, d.state(x.shape[1:2]), d.state(x.shape[1:2], POSITIVE), affine(d, x.shape[1])


attention = Family("attention", ranks=(3,))


@attention.where(ranks=(3, 4)).rule("F.scaled_dot_product_attention", scale=[0.5])
def _attention(d: Draft, x: Value) -> tuple:
    *batch, queries, width = x.shape
    keys, masking = d.pick(queries, d.size()), d.below(4)
    key, value = d.tensor([*batch, keys, width]), d.tensor([*batch, keys, d.pick(width, d.size())])
    if masking > 1:
        return x, key, value, d.tensor([queries, keys], "bool" if masking == 2 else x.dtype)
    return x, key, value, {"is_causal": True} if masking else {}


def heads(d: Draft, x: Value) -> int:
    return d.pick(*(count for count in (1, 2, 3) if x.shape[-1] % count == 0))


@attention.rule("nn.MultiheadAttention")
def _multihead(d: Draft, x: Value) -> str:
    layer = d.layer("nn.MultiheadAttention", x.shape[-1], heads(d, x), d.options(batch_first=[True]))
    memory = d.like(x)
    return f"{layer}({x}, {memory}, {memory}" + d.pick(")", ", need_weights=False)[0]")


attention.where(least=3, half=False)(
    "nn.TransformerEncoderLayer",
    lambda d, x: (x.shape[-1], heads(d, x), 4, {"dropout": 0.0, "activation": "gelu"}),
    norm_first=[True],
)

recurrent = Family("recurrent", ranks=(2,), half=False)
recurrent("nn.RNNCell nn.GRUCell nn.LSTMCell", lambda d, x: (x.shape[-1], d.size()), bias=[False])


@recurrent.where(ranks=(3,)).rule("nn.RNN nn.GRU nn.LSTM")
def _recurrent(d: Draft, x: Value) -> str:
    options = d.options(bias=[False], bidirectional=[False, True])
    # The loop over time is unrolled, so it is kept short.
    return f"{d.layer(d.operator.path, x.shape[-1], d.size(), options)}({x}[:2])[0]"


@Family("indexing", exact=True).rule("nn.Embedding")
def _embedding(d: Draft, x: Value) -> str:
    layer = d.layer("nn.Embedding", 5, d.size(), d.options(padding_idx=[0]))
    return f"{layer}({d.index(x.shape[:3], 5)}), {x}.clone()"
