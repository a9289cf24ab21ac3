"""Saves what turns text or sound into a model's inputs, in forms that need no PyTorch."""

from __future__ import annotations

import json
from typing import Any

from exporter.artifact.generation import FEATURES_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from exporter.errors import UsageError


def text_files(processor: Any) -> dict[str, bytes]:
    tokenizer = getattr(processor, "tokenizer", processor)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise UsageError(
            f"{type(tokenizer).__name__} is not backed by the tokenizers library, so it cannot be saved "
            "for use without transformers"
        )
    config = {
        **tokenizer.special_tokens_map,
        "chat_template": tokenizer.get_chat_template() if tokenizer.chat_template else None,
    }
    # A tokenizer keeps the padding and the truncation of its latest call.
    whole = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    files = {TOKENIZER_FILE: whole, TOKENIZER_CONFIG_FILE: config}
    extractor = getattr(processor, "feature_extractor", None)
    if type(extractor).__name__ == "WhisperFeatureExtractor":
        assert extractor is not None
        files[FEATURES_FILE] = extractor.to_dict() | {"mel_filters": extractor.mel_filters.tolist()}
    return {name: json.dumps(data, ensure_ascii=False).encode() for name, data in files.items()}
