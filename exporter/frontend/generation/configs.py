"""What a model's config and its generation config say about generating."""

from __future__ import annotations

import json
from typing import Any

import transformers
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from exporter.artifact.generation import Generation
from exporter.errors import Refusal, UnsupportedError, UsageError

# These choose how transformers computes or what it returns, or count only beside a setting that is refused.
_WITHOUT_EFFECT_ON_TOKENS = frozenset({
    "transformers_version", "use_cache", "cache_implementation", "cache_config", "max_cache_len",
    "compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size", "low_memory",
    "output_attentions", "output_hidden_states", "output_scores", "output_logits", "length_penalty",
    "early_stopping", "num_assistant_tokens", "num_assistant_tokens_schedule",
    "assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind",
    "alignment_heads", "max_initial_timestamp_index", "prev_sot_token_id",
})  # fmt: skip


def is_whisper(model: Any) -> bool:
    return isinstance(model, WhisperGenerationMixin)


def position_limit(model: Any) -> int | None:
    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 1), None)


def described(model: Any, max_length: int, batch_size: int) -> Generation:
    """For reading a prompt a token at a time."""
    whisper = is_whisper(model)
    if not whisper and type(model).generate is not transformers.GenerationMixin.generate:
        reason = f"{type(model).__name__} has a generate of its own, whose steps a generator would leave out"
        raise UnsupportedError(reason, [Refusal("generate", reason, "an unknown line")])
    known = transformers.GenerationConfig().to_dict()
    settings = json.loads(model.generation_config.to_json_string(use_diff=True))
    if whisper and not settings.get("forced_decoder_ids"):
        settings["forced_decoder_ids"] = getattr(model.config, "forced_decoder_ids", None)
    config = {
        name: value
        for name, value in settings.items()
        if (whisper or name in known) and name[0] != "_" and name not in _WITHOUT_EFFECT_ON_TOKENS
        if value is not None
    }
    encoder = getattr(model.config, "encoder", None)
    return Generation(
        max_length, batch_size, chunk=1, padded_until=0, position_limit=position_limit(model), config=config,
        keeps_decoder_prompt=whisper or "donut" in getattr(encoder, "model_type", ""),
        languages=dict(TO_LANGUAGE_CODE) if whisper else None,
    )  # fmt: skip


def require_fixed_rotation(model: Any, max_length: int) -> None:
    """Past a length, some rotary embeddings change for the whole sequence, also for cached keys."""
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = each.get("rope_type")
        if kind in ("dynamic", "longrope"):
            limit = config.max_position_embeddings
            limit = each.get("original_max_position_embeddings", limit) if kind == "longrope" else limit
            if max_length > limit:
                raise UsageError(
                    f"this model's rotary embedding ({kind}) changes beyond {limit} tokens, "
                    f"which a cache cannot follow; give max_length={limit} or less"
                )
