"""`export-mlir generate DIR "a prompt"`: text from a saved generator, without PyTorch."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from exporter._support.progress import announce
from exporter._support.text import decode_text
from exporter.errors import UsageError

from .options import RuntimeChoice, runtime_options, subcommand
from .terminal import Terminal

if TYPE_CHECKING:
    from exporter.artifact.entries import EntriesArtifact
    from exporter.execution.generation.text import Tokenizer

_FOR_SAMPLING = ("temperature", "top_k", "top_p", "seed")


def _settings(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    try:
        return {key: json.loads(value) for key, _equals, value in (text.partition("=") for text in values)}
    except (ValueError, RecursionError):
        raise click.BadParameter("write it as KEY=JSON, as in repetition_penalty=1.2") from None


@subcommand()
@click.argument("folder", metavar="DIR")
@click.argument("prompt")
@click.option(
    "--chat", is_flag=True, help="Put the prompt into the model's chat template, as the user's turn."
)
@click.option("--system", metavar="TEXT", help="A system message. Implies --chat.")
@click.option(
    "-n", "--max-new-tokens", type=click.IntRange(1), metavar="N",
    help="Stop after this many tokens.  [default: the model's own limit, or until the cache is full]",
)  # fmt: skip
@click.option(
    "--sample/--greedy", "do_sample", default=None,
    help="Draw each token, or take the likeliest. The next four options imply --sample.",
)  # fmt: skip
@click.option("--temperature", type=float, metavar="X", help="Divide the logits by X.")
@click.option("--top-k", type=int, metavar="N", help="Draw from the N likeliest tokens. 0 is all.")
@click.option("--top-p", type=float, metavar="X", help="Draw from the likeliest tokens that add up to X.")
@click.option("--seed", type=int, metavar="N", help="Make the draws repeatable.")
@click.option("--language", metavar="NAME", help="For Whisper: the spoken language.  [default: detected]")
@click.option("--task", metavar="NAME", help="For Whisper: transcribe or translate.")
@click.option(
    "--set", "others", multiple=True, metavar="KEY=JSON", callback=_settings,
    help="Any other setting of generate, such as repetition_penalty=1.2. Repeatable.",
)  # fmt: skip
@runtime_options
def command(
    terminal: Terminal, folder: str, prompt: str, chat: bool, system: str | None, others: dict[str, Any],
    choice: RuntimeChoice, **flags: Any,
) -> int:  # fmt: skip
    """Continue PROMPT with the generator in DIR, and show the text as it comes.

    With - the prompt is read from standard input. For a speech model, PROMPT is a WAV file.
    """
    from exporter.execution.generation.text import Tokenizer
    from exporter.execution.generation.whisper import search_for
    from exporter.execution.program import load

    program = load(Path(folder).expanduser())
    if program.manifest.kind != "generator":
        raise UsageError(f"{folder} is not a generator; export the model with --generate")
    tokenizer = Tokenizer(program.artifact)
    inputs = _inputs(program.artifact, tokenizer, prompt, chat or system is not None, system)
    settings = {name: value for name, value in flags.items() if value is not None} | others
    if not settings.keys().isdisjoint(_FOR_SAMPLING) and not settings.setdefault("do_sample", True):
        raise UsageError("--greedy draws nothing, so it takes no --temperature, --top-k, --top-p or --seed")
    # The arguments are checked before the time is spent on compiling.
    search = search_for(program.manifest, inputs, settings)
    start, room = search.tokens.shape[1], program.manifest.generation.max_length
    if search.settings.max_new_tokens is None and "max_length" not in settings:
        most = search.end if search.settings.max_length else room
        limit = min(most, room, program.manifest.generation.position_limit or room)
        search = search_for(program.manifest, inputs, settings | {"max_new_tokens": max(limit - start, 1)})
    runtime = choice.resolve(program.manifest.target)
    generator = program.compile(runtime, choice.options)
    terminal.notices(generator.notes)
    announce("reading the prompt")
    tokens: list[int] = []

    def new_tokens() -> Iterator[int]:
        for chosen in search.steps(generator.sequences):
            tokens.append(int(chosen[0]))
            yield tokens[-1]

    before = search.tokens[0].tolist() if search.prompt.source is None else []
    text = terminal.stream(tokenizer.pieces(new_tokens(), before))
    search.result()  # Refuses an ending that transformers would go on from.
    has_ended = tokens[-1] in search.settings.eos_token_id
    if not has_ended and start + len(tokens) == room:
        terminal.notices([f"stopped at the generator's max_length of {room} tokens"])
    ending = "end token" if has_ended else "length"
    terminal.result(
        {"runtime": runtime.name, "text": text, "tokens": tokens, "ending": ending, "exit_code": 0}
    )
    return 0


def _inputs(
    artifact: EntriesArtifact, tokenizer: Tokenizer, prompt: str, chat: bool, system: str | None
) -> dict[str, Any]:
    import numpy as np

    from exporter.artifact.generation import ENCODE
    from exporter.artifact.storage import numpy_dtype_of_model

    encoder = artifact.manifest.entries.get(ENCODE)
    if encoder and (spec := encoder.signature.caller_inputs[0]).name != "input_ids":
        from exporter.execution.generation.speech import features_of

        if chat:
            raise UsageError("a speech model has no chat template; leave out --chat and --system")
        return {
            spec.name: features_of(Path(prompt).expanduser(), artifact)[None].astype(
                numpy_dtype_of_model(spec)
            )
        }
    text = decode_text(sys.stdin.buffer.read()) if prompt == "-" else prompt
    messages = [{"role": "system", "content": system or ""}] * (system is not None)
    ids = (
        tokenizer.encode_chat([*messages, {"role": "user", "content": text}])
        if chat
        else tokenizer.encode(text)
    )
    return {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)))} if ids else {}
