"""`export-mlir inspect model.py`: what is in a model, and whether it fits."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from exporter._support.stored import write_whole
from exporter.compiler.options import ExportOptions
from exporter.errors import UnsupportedError
from exporter.targets import TARGET_NAMES

from . import inspect_tables
from .entries import entry_option, for_each_function, functions_of
from .options import (
    Mode,
    Source,
    export_flags,
    mode_options,
    source_options,
    subcommand,
)
from .output_file import output_file
from .terminal import Terminal

if TYPE_CHECKING:
    from exporter.frontend.modelfile import ModelFile

STAGES = ("aten", "decomposed", "ir", "optimized", "legal", "text")


@subcommand()
@click.option(
    "--stage", "listed", multiple=True, type=click.Choice([*STAGES, "all"]),
    help="Print the graph at this stage instead of the tables. Repeatable.",
)  # fmt: skip
@click.option(
    "--passes",
    "lists_passes",
    is_flag=True,
    help="List the passes for --target, with their time, instead of the tables.",
)
@click.option(
    "--after",
    multiple=True,
    metavar="PASS",
    help="Print the IR after this pass instead of the tables. Repeatable.",
)
@click.option("--nodes", is_flag=True, help="Add a table of every node.")
@click.option("--depth", type=click.IntRange(0), metavar="N", help="List modules down to this depth.")
@click.option("--all", "whole", is_flag=True, help="Do not shorten the tables.")
@click.option("-o", "--html", metavar="FILE", help="Write a picture of the graph, as one HTML page.")
@entry_option
@export_flags
@mode_options
@source_options
def command(
    terminal: Terminal,
    source: Source,
    mode: Mode,
    export_options: ExportOptions,
    listed: tuple[str, ...],
    lists_passes: bool,
    after: tuple[str, ...],
    nodes: bool,
    depth: int | None,
    whole: bool,
    html: str | None,
    entry: str | None,
) -> int:
    """Show a model's operators, work and memory, what is folded and fused, and which targets can take it.

    Every target is tried, unless --target names one. The model is not run.
    """
    page = None if html is None else output_file(html, "--html", ".html")
    file = source.load(mode, export_options)
    terminal.notices(file.notices)
    from exporter.compiler.stages import collector_paused
    from exporter.debugging.inspection import listing, listing_after, pass_report, render_page, survey

    def show(function_name: str, function: ModelFile) -> dict[str, Any]:
        result: dict[str, Any] = {"model": source.model}
        shows_tables = not (listed or after or lists_passes)
        with collector_paused():
            stages = mode.stages(function, export_options)
            terminal.notices(dict.fromkeys(stages.captured.notices))
            for stage in STAGES if "all" in listed else listed:
                text = result.setdefault("listings", {})[stage] = listing(stages, stage)
                terminal.say(f"// {stage}\n{text}\n" if len(listed) > 1 or after or "all" in listed else text)
            for name in after:
                text = result.setdefault("after", {})[name] = listing_after(stages, name)
                terminal.say(f"// after {name}\n{text}\n" if listed or len(after) > 1 else text)
            if page or terminal.json or shows_tables:
                is_default = click.get_current_context().get_parameter_source("target").name == "DEFAULT"  # type: ignore[union-attr]
                result |= survey(stages, TARGET_NAMES if is_default else [str(export_options.target)])
            report = pass_report(stages) if lists_passes or terminal.json else {}
        if lists_passes:
            inspect_tables.show_passes(terminal, report)
        if shows_tables:
            inspect_tables.show(terminal, result, nodes=nodes, depth=depth, whole=whole)
        if export_options.mesh and (shows_tables or terminal.json):
            from exporter.debugging.inspection.partition import partition

            result["partition"] = partition(stages.artifact)
            inspect_tables.show_partition(terminal, result["partition"])
        if page:
            if result["graph"] is None:
                raise UnsupportedError(f"there is no graph to draw: {result['targets'][0]['message']}")
            html = render_page(Path(source.model).name, result | {"listings": None, "after": None})
            own_page = (
                page.with_suffix(f".{function_name}{page.suffix}") if function_name and not entry else page
            )
            write_whole(own_page, lambda path: path.write_text(html, encoding="utf-8"))
            terminal.warn(f"wrote {own_page}", style="")
        return result | report | {"exit_code": 0}

    return for_each_function(terminal, functions_of(file, mode, export_options, entry), show)
