"""What Whisper's own `generate` adds, for up to 30 seconds of speech and without timestamps.

Its prompt names the language and the task, and its result lacks the prompt and the end token.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from exporter.artifact.entries import EntriesManifest
from exporter.artifact.sequences import Sequences
from exporter.errors import UsageError

from .search import Search

OWN_SETTINGS = (
    "language", "task", "lang_to_id", "task_to_id", "is_multilingual", "no_timestamps_token_id",
    "forced_decoder_ids",
)  # fmt: skip
_TO_DETECT = -1
_DEFAULT_LENGTH = 20


def search_for(manifest: EntriesManifest, tensors: Mapping[str, Any], keywords: Mapping[str, Any]) -> Search:
    assert manifest.generation
    return (Search if manifest.generation.languages is None else WhisperSearch)(manifest, tensors, keywords)


class WhisperSearch(Search):
    def _own_settings(
        self, config: Mapping[str, Any], keywords: Mapping[str, Any]
    ) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        self._own = {name: value for name, value in {**config, **keywords}.items() if name in OWN_SETTINGS}
        config, keywords = (
            {k: v for k, v in each.items() if k not in OWN_SETTINGS} for each in (config, keywords)
        )
        # Whisper samples if, and only if, the call gives a temperature above 0.
        temperature = keywords.get("temperature")
        if keywords.get("do_sample") and not temperature:
            raise UsageError("Whisper samples only with a temperature; pass one above 0")
        return config, {**keywords, "do_sample": bool(temperature)}

    def _first_tokens(self) -> np.ndarray:
        own, given = self._own, self.prompt.tokens
        language, task = own.get("language"), own.get("task")
        if given.shape[1] > 1 or (given != self.settings.decoder_start_token_id).any():
            raise UsageError("Whisper makes its own decoder_input_ids; pass language and task instead")
        if (language or task) and not (own.get("is_multilingual", True) and own.get("lang_to_id")):
            raise UsageError("this Whisper knows only one language, so it takes neither language nor task")
        following: list[int | None] = []
        if language is None and task is None:
            following = [token for _, token in own.get("forced_decoder_ids") or ()]
        if own.get("lang_to_id") and (language or following[:1] in ([], [None])):
            following[:1] = [_TO_DETECT]
        if task or (language and own.get("task_to_id")):
            following.append(self._task_token(task or "transcribe"))
        if (last := own.get("no_timestamps_token_id")) is not None and following[-1:] != [last]:
            following.append(last)
        known = np.array([token for token in following if token is not None], np.int64)
        tokens = np.concatenate([given, np.tile(known, (len(given), 1))], 1)
        if language:
            names = [language] * len(given) if isinstance(language, str) else list(language)
            if len(names) != len(given):
                raise UsageError(f"language names {len(names)} languages for {len(given)} recordings")
            tokens[:, 1] = [self._language_token(name) for name in names]
        self._prompt_length = tokens.shape[1]
        return tokens

    def _task_token(self, task: str) -> int:
        tasks = self._own.get("task_to_id") or {}
        if task not in tasks:
            raise UsageError(f"the task must be {' or '.join(tasks)}, not {task!r}")
        return tasks[task]

    def _language_token(self, language: str) -> int:
        name, tokens = str(language).lower(), self._own["lang_to_id"]
        token = name if name in tokens else f"<|{(self.generation.languages or {}).get(name, name)}|>"
        if token not in tokens:
            raise UsageError(
                f"this Whisper does not know the language {language!r}; give a name or a code, as en"
            )
        return tokens[token]

    def _last_length(self, length: int) -> int:
        settings, limit = self.settings, self.generation.position_limit or self.generation.max_length
        if settings.max_new_tokens is not None:
            return length + settings.max_new_tokens
        return min((settings.max_length or _DEFAULT_LENGTH) + length, limit)

    def _read_prompt(self, sequences: Sequences) -> np.ndarray:
        if (self.tokens == _TO_DETECT).any():
            languages = np.array(sorted(self._own["lang_to_id"].values()))
            logits = sequences.append(self.tokens[:, :1]).astype(np.float32)
            self.tokens[:, 1] = languages[logits[:, languages].argmax(1)]
        return sequences.append(self.tokens[:, sequences.length :])

    def result(self) -> np.ndarray:
        new = self.tokens[:, self._prompt_length :]
        has_ended = np.isin(new, self.settings.eos_token_id).cumsum(1) > 0
        is_timestamp = (new > self._own.get("no_timestamps_token_id", np.inf)) & ~has_ended
        if (is_timestamp[:, 1:] & is_timestamp[:, :-1]).any():
            raise UsageError(
                "Whisper has ended a segment with timestamps, after which transformers goes on from that "
                "time in the recording. That is not implemented; pass a shorter recording"
            )
        return np.where(has_ended, self.settings.padding or 0, new)[:, : (~has_ended).sum(1).max()]
