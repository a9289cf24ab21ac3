"""Chooses each row's next token from its logits, by the rules of transformers and in their order."""

from __future__ import annotations

import numpy as np

from exporter.errors import RuntimeFailure, UsageError

from .settings import Settings


class Chooser:
    """`mask` is the prompt's, `given` are the caller's input_ids, and `end` is the length to stop at."""

    def __init__(self, settings: Settings, mask: np.ndarray, given: np.ndarray, end: int) -> None:
        self._settings, self._end, self._given = settings, end, given.tolist()
        self._prompt_length, self._pads = mask.shape[1], mask.argmax(1)
        self._random = np.random.default_rng(settings.seed)

    def choose(self, logits: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """`tokens` are the rows so far, with their prompts."""
        scores = logits.astype(np.float32)
        if np.isnan(scores).any():
            raise RuntimeFailure(f"the logits after token {tokens.shape[1]} hold NaN")
        return np.array(
            [self._choose(*row) for row in zip(scores, tokens, self._pads, self._given, strict=True)],
            np.int64,
        )

    def _choose(self, scores: np.ndarray, tokens: np.ndarray, pads: int, given: list[int]) -> int:
        settings = self._settings
        if settings.repetition_penalty != 1:
            seen = _known(tokens[pads:], scores)
            penalty = np.float32(settings.repetition_penalty)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        scores[_known(self._banned(tokens.tolist(), given), scores)] = -np.inf
        if forced := self._forced(len(tokens)):
            if max(forced) >= len(scores):
                raise UsageError(f"the forced token {max(forced)} is not among the model's {len(scores)}")
            scores[:] = -np.inf
            scores[list(forced)] = 0
        scores[_known(self._suppressed(len(tokens)), scores)] = -np.inf
        return self._sample(scores) if settings.do_sample else int(scores.argmax())

    def _banned(self, tokens: list[int], given: list[int]) -> list[int]:
        settings = self._settings
        banned = _repeating(tokens, tokens, settings.no_repeat_ngram_size)
        banned += _repeating(tokens, given, settings.encoder_no_repeat_ngram_size)
        for *start, last in settings.bad_words_ids:
            is_next = len(start) < len(tokens) and tokens[len(tokens) - len(start) :] == start
            banned += [last] * (is_next and bool(start or last not in settings.eos_token_id))
        least = settings.min_new_tokens
        if len(tokens) < (settings.min_length if least is None else self._prompt_length + least):
            banned += settings.eos_token_id
        return banned

    def _forced(self, length: int) -> tuple[int, ...]:
        settings = self._settings
        if length == self._end - 1 and settings.forced_eos_token_id:
            return settings.forced_eos_token_id
        return (
            (settings.forced_bos_token_id,)
            if length == 1 and settings.forced_bos_token_id is not None
            else ()
        )

    def _suppressed(self, length: int) -> tuple[int, ...]:
        settings = self._settings
        first = self._prompt_length + (self._prompt_length == 1 and settings.forced_bos_token_id is not None)
        return settings.suppress_tokens + settings.begin_suppress_tokens * (length == first)

    def _sample(self, scores: np.ndarray) -> int:
        return int(self._random.choice(len(scores), p=probabilities(scores, self._settings)))


def probabilities(scores: np.ndarray, settings: Settings) -> np.ndarray:
    """What a token is drawn from, after the temperature, top-k, top-p and min-p."""
    if not np.isfinite(peak := scores.max()):
        raise UsageError(f"no token can be drawn: the highest score is {peak}")
    weights = np.exp((scores.astype(np.float64) - peak) / settings.temperature)
    if 0 < settings.top_k < len(scores):
        weights[scores < np.partition(scores, -settings.top_k)[-settings.top_k]] = 0
    if settings.top_p < 1:
        kept = np.flatnonzero(weights)
        rising = kept[np.argsort(weights[kept])]
        is_tail = np.cumsum(weights[rising]) <= (1 - settings.top_p) * weights.sum()
        weights[rising[:-1][is_tail[:-1]]] = 0
    weights[weights < settings.min_p] = 0  # The likeliest token has the weight 1.
    return weights / weights.sum()


def _repeating(tokens: list[int], text: list[int], size: int) -> list[int]:
    """The next tokens that would complete one of the text's n-grams of that size."""
    if not size or len(tokens) < size - 1:
        return []
    start = tokens[len(tokens) - size + 1 :]
    return [text[at + size - 1] for at in range(len(text) - size + 1) if text[at : at + size - 1] == start]


def _known(tokens: np.ndarray | list[int] | tuple[int, ...], scores: np.ndarray) -> np.ndarray:
    """Those of the tokens that have a score. An input's vocabulary may be larger than the output's."""
    tokens = np.asarray(tokens, np.int64)
    return tokens[(tokens >= 0) & (tokens < len(scores))]
