"""The tables of `export-mlir inspect`."""

from __future__ import annotations

import os
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .terminal import Terminal, byte_size, quantity

_MOST_ROWS, _MOST_MODULES, _MOST_FUSIONS = 10, 24, 4
_WHY = {"folded": "folded to a constant", "simplified": "simplified or merged", "unused": "unused"}


def show(terminal: Terminal, survey: dict[str, Any], *, nodes: bool, depth: int | None, whole: bool) -> None:
    tables, graph = _Tables(terminal, whole), survey["graph"]
    sizes = ", ".join(f"{name} = {size}" for name, size in survey["sizes"].items())
    terminal.say(f"{survey['model']}: {survey['kind']}" + f", counted at {sizes}" * bool(sizes), "bold")
    if graph:
        tables.totals(graph)
    tables.stages(survey["stages"])
    if graph:
        tables.operators(graph)
        tables.modules(graph, depth)
        tables.removed(graph["removed"])
        tables.fusions(graph)
        if nodes:
            tables.nodes(graph["nodes"])
    tables.targets(survey["targets"])
    for caveat in graph["caveats"] if graph else ():
        terminal.say(f"note: {caveat}")


def show_passes(terminal: Terminal, report: dict[str, Any]) -> None:
    rows = [[run["name"], f"{run['seconds'] * 1000:.2f} ms", run["nodes"]] for run in report["passes"]]
    terminal.table(["pass", "time", "nodes after"], rows, (1, 2))
    if report["passes_stopped_by"]:
        terminal.say(f"\nthe remaining passes did not run: {report['passes_stopped_by']}")


def _place(source: str) -> str:
    return os.path.basename(source)


def _share(part: int, total: int) -> str:
    return f"{part / total:.1%}" if total else ""


def _counted(counts: Any) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts)


@dataclass
class _Tables:
    terminal: Terminal
    whole: bool

    def _table(
        self, header: Sequence[str], rows: list[Any], numeric: Sequence[int], most: int | None
    ) -> None:
        shown = rows if self.whole else rows[:most]
        self.terminal.say()
        self.terminal.table(header, shown, numeric)
        self._more(len(rows) - len(shown))

    def _more(self, count: int) -> None:
        if count:
            self.terminal.say(f"and {count} more (--all)", "dim")

    def totals(self, graph: dict[str, Any]) -> None:
        totals = graph["totals"]
        peak = next((node for node in graph["nodes"] if node["name"] == totals["peak_at"]), None)
        where = f", at {peak['name']} {peak['operator']} in {peak['module'] or 'the model'}" if peak else ""
        matrix = _share(totals["matrix_flops"], totals["flops"]) or "none"
        for label, text in {
            "FLOPs": f"{quantity(totals['flops'])} ({matrix} in matrix products and convolutions)",
            "weights": f"{byte_size(totals['weight_bytes'])} ({totals['parameters']:,} parameters)",
            "activations": f"{byte_size(totals['activation_bytes'])} in all, "
            f"{byte_size(totals['peak_activation_bytes'])} live at most{where}",
            "peak memory": f"{byte_size(totals['peak_bytes'])} with the weights, constants and inputs",
        }.items():
            self.terminal.say(f"{label:<12} {text}")

    def stages(self, stages: dict[str, Any]) -> None:
        rows = [
            [
                name,
                stage["nodes"],
                len(stage["operators"]),
                _counted([*stage["operators"].items()][: None if self.whole else 3]),
            ]
            for name, stage in stages.items()
        ]
        self._table(["stage", "nodes", "kinds", "most frequent"], rows, (1, 2), None)

    def operators(self, graph: dict[str, Any]) -> None:
        rows = [[row["operator"], *self._work(row, graph)] for row in graph["operators"]]
        self._table(["operator", "nodes", "FLOPs", "share", "activations"], rows, range(1, 5), _MOST_ROWS)

    def _work(self, row: dict[str, Any], graph: dict[str, Any]) -> list[Any]:
        share = _share(row["flops"], graph["totals"]["flops"])
        return [row["nodes"], quantity(row["flops"]), share, byte_size(row["activation_bytes"])]

    def modules(self, graph: dict[str, Any], depth: int | None) -> None:
        modules, levels = graph["modules"], Counter(row["depth"] for row in graph["modules"])
        most = None if depth is not None else _MOST_MODULES
        if depth is None:
            fitting = [
                level for level in levels if sum(levels[above] for above in range(level + 1)) <= _MOST_MODULES
            ]
            depth = max(levels) if self.whole else max(1, *fitting)
        rows = [
            [
                "  " * row["depth"] + (row["module"] or "(model)"),
                *self._work(row, graph),
                byte_size(row["weight_bytes"]),
            ]
            for row in modules
            if row["depth"] <= depth
        ]
        self._table(["module", "nodes", "FLOPs", "share", "activations", "weights"], rows, range(1, 6), most)

    def removed(self, removed: list[dict[str, Any]]) -> None:
        rows = [[row["aten"], row["count"], _WHY[row["why"]], _place(row["source"])] for row in removed]
        if rows:
            self._table(["removed at export", "count", "why", "line"], rows, (1,), _MOST_ROWS)
        else:
            self.terminal.say("\nnothing was folded or removed at export")

    def fusions(self, graph: dict[str, Any]) -> None:
        fusions, saved = graph["fusions"], byte_size(graph["totals"]["fusion_bytes_saved"])
        self.terminal.say(
            f"\nelementwise fusion groups: {len(fusions)}, saving {saved} of memory traffic", "bold"
        )
        alike: dict[Any, list[dict[str, Any]]] = {}
        for group in fusions:
            alike.setdefault(group["nodes"][0] if self.whole else tuple(group["operators"]), []).append(group)
        kinds = sorted(alike.values(), key=lambda groups: -sum(group["bytes_saved"] for group in groups))
        for first, *others in kinds if self.whole else kinds[:_MOST_FUSIONS]:
            where = "the gradient of " * first["backward"] + (first["module"] or "the model")
            traffic = f"{byte_size(first['bytes_fused'])} instead of {byte_size(first['bytes_apart'])}"
            more = f" (and {len(others)} alike)" * bool(others)
            self.terminal.say(f"{first['type']} in {where}: {len(first['nodes'])} nodes, {traffic}{more}")
            self.terminal.say(textwrap.indent("\n".join(first["formula"]), "    "))
        self._more(0 if self.whole else sum(map(len, kinds[_MOST_FUSIONS:])))

    def nodes(self, nodes: list[dict[str, Any]]) -> None:
        rows = [
            [node["name"], node["operator"], node["type"], quantity(node["flops"])]
            + [byte_size(node[key]) for key in ("weight_bytes", "activation_bytes", "live_bytes")]
            + [node["module"] + " (backward)" * node["backward"], _place(node["source"])]
            for node in nodes
        ]
        header = ["node", "operator", "type", "FLOPs", "weights", "result", "live", "module", "line"]
        self._table(header, rows, range(3, 7), None)

    def targets(self, targets: list[dict[str, Any]]) -> None:
        rows, refusing = [], dict[str, list[str]]()
        for verdict in targets:
            if verdict["accepts"]:
                rows.append(
                    [verdict["target"], "yes", verdict["nodes"], _counted(verdict["expands"].items())]
                )
            else:
                rows.append([verdict["target"], "no", "", ""])
                refusing.setdefault(verdict["message"], []).append(verdict["target"])
        self._table(["target", "accepts", "nodes", "expanded composites"], rows, (2,), None)
        for message, names in refusing.items():
            self.terminal.say(f"\n{', '.join(names)}: {message}")


def show_partition(terminal: Terminal, found: dict[str, Any]) -> None:
    terminal.say(f"\n{found['devices']}")
    memory = found["memory_per_device"]
    rows = [(name, byte_size(size)) for name, size in (memory | {"total": sum(memory.values())}).items()]
    terminal.table(("on each device", "memory"), rows, numeric=(1,))
    terminal.say("" if found["collectives"] else "XLA put in no collective")
    if moves := [(row["name"], str(row["count"]), byte_size(row["bytes"])) for row in found["collectives"]]:
        terminal.table(("collective", "count", "results on each device"), moves, numeric=(1, 2))
