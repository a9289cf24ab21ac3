"""The settings of one `generate`: transformers' names and defaults, the model's config, and the keywords."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from exporter.errors import UsageError

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Tokens = tuple[Count, ...]

# Settings that are not implemented, each with the value at which it does nothing. So does None.
_NEUTRAL: dict[str, object] = {
    "num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "diversity_penalty": 0,
    "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "guidance_scale": 1, "length_penalty": 1,
    "encoder_repetition_penalty": 1, "use_cache": True, "penalty_alpha": 0,
    **dict.fromkeys((
        "early_stopping", "remove_invalid_values", "renormalize_logits", "token_healing", "output_scores",
        "output_logits", "output_attentions", "output_hidden_states", "return_dict_in_generate",
        "return_timestamps", "return_token_timestamps", "condition_on_prev_tokens", "use_mtp",
    ), False),
}  # fmt: skip
_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")


class Settings(msgspec.Struct, frozen=True):
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_length: Annotated[int, Meta(ge=1)] | None = None
    min_new_tokens: Count | None = None
    min_length: Count = 0
    do_sample: bool = False
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_k: Count = 50
    top_p: Share = 1.0
    min_p: Share = 0.0
    seed: Count | None = None
    repetition_penalty: Positive = 1.0
    no_repeat_ngram_size: Count = 0
    encoder_no_repeat_ngram_size: Count = 0
    bad_words_ids: tuple[Annotated[Tokens, Meta(min_length=1)], ...] = ()
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: Tokens = ()
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    decoder_start_token_id: Count | None = None

    @property
    def padding(self) -> int | None:
        """What follows the end of a row."""
        return next(iter(self.eos_token_id), None) if self.pad_token_id is None else self.pad_token_id


def settings_of(config: Mapping[str, Any], keywords: Mapping[str, Any]) -> Settings:
    """A keyword overrides the model's config, and None switches a setting off."""
    given = {name: _plain(value) for name, value in {**config, **keywords}.items()}
    for name in unimplemented(given):
        _refuse(name, given[name], name in keywords)
    values = {name: given[name] for name in Settings.__struct_fields__ if given.get(name) is not None}
    if "top_k" in keywords:
        values.setdefault("top_k", 0)
    for name in ("eos_token_id", "forced_eos_token_id"):
        if isinstance(values.get(name), int):
            values[name] = [values[name]]
    try:
        settings = msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        raise UsageError(f"a setting of generate is not valid: {error}") from None
    idle = [name for name in _FOR_SAMPLING if keywords.get(name) is not None]
    if idle and not settings.do_sample and keywords.get("do_sample") is None:
        raise UsageError(f"{idle[0]} is for sampling; pass do_sample=True with it")
    if settings.do_sample and not settings.temperature:
        raise UsageError("sampling needs a temperature above 0; for greedy search pass do_sample=False")
    return settings


def unimplemented(settings: Mapping[str, Any]) -> list[str]:
    """The names of the settings that ask for something which `generate` does not do."""
    return [
        name
        for name, value in settings.items()
        if name not in Settings.__struct_fields__ and value is not None
        if not (isinstance(value, (int, float)) and value == _NEUTRAL.get(name))
    ]


def _plain(value: Any) -> Any:
    """A tensor or a NumPy number as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _refuse(name: str, value: object, is_keyword: bool) -> None:
    if not is_keyword:
        raise UsageError(
            f"the model's generation config sets {name}={value!r:.60}, which is not implemented; "
            f"pass {name}={_NEUTRAL.get(name)} to generate without it"
        )
    close = [] if name in _NEUTRAL else difflib.get_close_matches(name, Settings.__struct_fields__, 1, 0.8)
    advice = f"did you mean {close[0]}?" if close else f"it takes {', '.join(Settings.__struct_fields__)}"
    raise UsageError(f"generate does not implement {name}={value!r:.60}; {advice}")
