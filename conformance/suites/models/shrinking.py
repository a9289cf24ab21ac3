"""One recipe that makes any transformers config small. It goes by settings' names, never by the model's."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

Settings = dict[str, Any]

VOCABULARY = 128
_WIDTH, _HEADS, _EXPERTS, _LAYERS = 64, 4, 4, 2
_WINDOW, _WINDOWS = 8, ("sliding_window", "attention_chunk_size", "attention_window_size", "window_size")

_DEPTH = re.compile(r"(.*_)?(num_|n_)?\w*(layers?|depth|blocks)")
_NOT_A_DEPTH = re.compile(
    r".*(feature_layer|select_layer|feat_extract|conv_layers|per_layer|_idx|max_window).*"
)
_EARLY_LAYERS = re.compile(r"first_k_dense_replace|num_dense_layers|moe_layer_start_index")
_PERIOD = re.compile(
    r".*(layer_period|layer_interval|attention_interval|sliding_window_pattern|every_n_layers)"
)
_VOCABULARY = re.compile(r".*vocab_size(_per_layer_input)?")
_TOKEN = re.compile(r".*token_(id|index)")
_HEAD_COUNT = re.compile(r"(.*_)?(heads|head|nhead)(_kv)?")
_SHARED_HEADS = re.compile(r".*(key_value|kv).*")
_HEAD_SIZE = re.compile(r".*(head_dim|head_size|d_kv|d_head|kv_channels|dim_head)")
_INNER_WIDTH = re.compile(
    r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|d_ff|d_inner|n_inner|dim_feedforward|mlp_dim|lora_rank|dff|ff_dim|intermediate_size_mlp)"
)
_WIDTH_NAME = re.compile(
    r".*(hidden_sizes?|hidden_dims?|d_model|n_embd|embed_dims?|embedding_size|embedding_dim|emb_dim|d_embed|projection_dim|proj_dim|conv_dim|_width|d_ssm)|dim"
)
_EXPERT_COUNT = re.compile(r".*(num|n)_(local_|routed_)?experts")
_CAPPED = {
    re.compile(
        r".*(experts_per_tok|experts_per_token|top_k_experts|moe_topk|moe_k|selected_experts)|top_k"
    ): 2,
    re.compile(r"n_group|topk_group|n_groups|mamba_n_groups"): 1,
    re.compile(r".*(num_queries|object_queries)"): 8,
    re.compile(r".*(chunk_size|state_size|d_state)"): 16,
    re.compile(r"max_source_positions"): 32,
    re.compile(r"num_frames|frames_per_clip"): 4,
    re.compile(r"max_position_embeddings|n_positions|max_seq_len"): 4096,
}


def variants(defaults: Settings) -> Iterator[Settings]:
    """From the smallest on. Widths are tied to each other in many ways, and each variant keeps other ties."""
    for keeps_image in (False, True):
        for narrow in (_uniform, _divided(16), _divided(4), _unchanged):
            yield _shrunk(defaults, narrow, keeps_image, {})


def with_narrow_windows(settings: Settings) -> Settings:
    return {
        key: with_narrow_windows(value)
        if isinstance(value, dict)
        else min(value, _WINDOW)
        if key in _WINDOWS and type(value) is int
        else value
        for key, value in settings.items()
    }


def _uniform(key: str, value: int, settings: Settings) -> int:
    if _HEAD_SIZE.fullmatch(key):
        return min(value, _WIDTH // _HEADS)
    if _HEAD_COUNT.fullmatch(key):
        is_grouped = _SHARED_HEADS.fullmatch(key) and value != settings.get("num_attention_heads")
        return min(value, 2) if is_grouped or value < _HEADS else _HEADS
    return min(value, _WIDTH) if _WIDTH_NAME.fullmatch(key) else value


def _divided(factor: int) -> Callable[[str, int, Settings], int]:
    def narrow(key: str, value: int, settings: Settings) -> int:
        is_narrowed = _HEAD_COUNT.fullmatch(key) or (
            _WIDTH_NAME.fullmatch(key) and not _HEAD_SIZE.fullmatch(key)
        )
        return max(value // factor, 1) if is_narrowed else value

    return narrow


def _unchanged(key: str, value: int, settings: Settings) -> int:
    return value


def _kept_layers(settings: Settings) -> tuple[int, list[int]]:
    """The number of layers, and the first layer of each kind."""
    count = next(
        (
            settings[key]
            for key in ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")
            if type(settings.get(key)) is int
        ),
        0,
    )
    patterns = [
        value for value in settings.values() if isinstance(value, (list, tuple)) and len(value) == count
    ]
    named = [pattern for pattern in patterns if all(isinstance(kind, (str, bool)) for kind in pattern)]
    kinds = list(zip(*named, strict=True))
    kept = {kinds.index(kind) for kind in kinds}
    while len(kept) < min(count, _LAYERS):
        kept.add(min(set(range(count)) - kept))
    return count, sorted(kept)


def _shrunk(
    settings: Settings, narrow: Callable[[str, int, Settings], int], keeps_image: bool, tokens: dict[int, int]
) -> Settings:
    count, kept = _kept_layers(settings)

    def number(key: str, value: int) -> int:
        if _TOKEN.fullmatch(key):
            return (
                value if value < VOCABULARY // 2 else tokens.setdefault(value, VOCABULARY - 1 - len(tokens))
            )
        if _VOCABULARY.fullmatch(key):
            return min(value, VOCABULARY)
        if _EARLY_LAYERS.fullmatch(key) or key.endswith("layer_offset"):
            return min(value, 1)
        if "shared_layers" in key:
            return 0
        if _PERIOD.fullmatch(key) or key == "depths":
            return min(value, _LAYERS)
        if _DEPTH.fullmatch(key) and not _NOT_A_DEPTH.fullmatch(key):
            return len(kept) if value == count and kept else min(value, _LAYERS)
        if _EXPERT_COUNT.fullmatch(key):
            return min(value, _EXPERTS)
        if _INNER_WIDTH.fullmatch(key):
            return min(value, 2 * _WIDTH)
        if key == "image_size" and not keeps_image:
            patch = settings.get("patch_size")
            return min(value, max(4 * patch, 64 // patch * patch) if type(patch) is int else 64)
        cap = next((cap for pattern, cap in _CAPPED.items() if pattern.fullmatch(key)), None)
        return narrow(key, value, settings) if cap is None else min(value, cap)

    def item(key: str, value: Any) -> Any:
        if (
            isinstance(value, dict)
            and value
            and all(str(inner).isdecimal() for inner in value)
            and "layer" in key
        ):
            return {
                kept.index(int(layer)): item("", own) for layer, own in value.items() if int(layer) in kept
            }
        if isinstance(value, dict):
            is_config = all(isinstance(inner, str) for inner in value) and not key.startswith(
                ("rope", "label")
            )
            return _shrunk(value, narrow, keeps_image, tokens) if is_config else value
        if isinstance(value, (list, tuple)):
            is_by_layer = (
                len(value) == count > _LAYERS
                and "conv" not in key
                and not key.startswith(("stage", "out_", "depths"))
            )
            value = [value[layer] for layer in kept] if is_by_layer else value
            is_of_layers = _DEPTH.fullmatch(key) and not is_by_layer
            return list(value) if is_of_layers else [item(key, each) for each in value]
        return number(key, value) if type(value) is int and value > 0 else value

    return {key: item(key, value) for key, value in settings.items()}
