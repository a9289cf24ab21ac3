"""Text to tokens and back, with the tokenizer that an artifact holds."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from exporter._support.nesting import parse_json
from exporter.artifact.entries import EntriesArtifact
from exporter.artifact.generation import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from exporter.errors import ArtifactError, RuntimeUnavailable, UsageError


class Tokenizer:
    def __init__(self, artifact: EntriesArtifact) -> None:
        if not {TOKENIZER_FILE, TOKENIZER_CONFIG_FILE} <= artifact.files.keys():
            raise UsageError(
                "the artifact has no tokenizer. Export it from hf:NAME, define `tokenizer` in the model "
                "file, or pass tokenizer= to export_generator"
            )
        try:
            import tokenizers
        except ImportError:
            raise RuntimeUnavailable("text needs the package tokenizers: pip install tokenizers") from None
        self._decoders = tokenizers.decoders
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(artifact.read(TOKENIZER_FILE))
            self._config = dict(parse_json(artifact.read(TOKENIZER_CONFIG_FILE)))
        except (ValueError, TypeError) as error:
            raise ArtifactError(f"the artifact's tokenizer is damaged: {error}") from None

    def encode(self, text: str) -> list[int]:
        return self._ids(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The messages in the chat template, up to where the model's answer begins."""
        if not (template := self._config.get("chat_template")):
            raise UsageError("the model has no chat template; leave out --chat")
        try:
            text = (
                _templates()
                .from_string(template)
                .render(self._config, messages=messages, add_generation_prompt=True)
            )
        except jinja2.TemplateError as error:
            raise UsageError(f"the model's chat template fails: {error}") from None
        return self._ids(text, add_special_tokens=False)  # The template writes those itself.

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError("the prompt holds bytes that are not text in this locale's encoding") from None
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text, piece by piece. A character may take several tokens, and `after` may bring a space."""
        stream = self._decoders.DecodeStream(ids=list(after) or None, skip_special_tokens=True)
        return filter(None, (stream.step(self._tokenizer, token) for token in tokens))


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's part for training, and prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _templates() -> jinja2.Environment:
    """With the settings and the names that chat templates are written for. A template is not trusted."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals |= {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime}
    return environment
