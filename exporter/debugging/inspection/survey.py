"""Everything that `export-mlir inspect` says about a model, as plain data."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from exporter import ir, passes
from exporter._support.progress import announce
from exporter.artifact.manifest import CALLER_ROLES, Role
from exporter.compiler.stages import Stages
from exporter.errors import ExportError, UnsupportedError
from exporter.ir import Trait
from exporter.passes.folding import fold

from .costs import Meter
from .fusions import fusion_groups
from .listings import AtenListing, value_names
from .views import storage_of


def survey(stages: Stages, targets: Sequence[str]) -> dict[str, Any]:
    """Counts are for the optimised IR at the example's sizes. `graph` is None if lowering refuses."""
    captured = stages.captured
    counts = {
        stage: AtenListing(captured, decomposed=stage != "aten").counts for stage in ("aten", "decomposed")
    }
    sizes = {name: axis.given for name, axis in captured.sizes.axes.items()}
    try:
        counts |= {"ir": _operator_counts(stages.lowered), "optimized": _operator_counts(stages.optimized)}
    except UnsupportedError as error:
        graph, verdicts = None, [_refused(target, error) for target in targets]
    else:
        announce("counting")
        graph = _measure(stages, Meter(sizes))
        verdicts = [_verdict(stages, target) for target in targets]
    return {
        "kind": captured.kind,
        "sizes": sizes,
        "stages": {
            name: {"nodes": counter.total(), "operators": dict(counter.most_common())}
            for name, counter in counts.items()
        },
        "graph": graph,
        "targets": verdicts,
    }


def pass_report(stages: Stages) -> dict[str, Any]:
    """The passes that run for the stages' own target, and the refusal that stopped them, if there was one."""
    stopped_by = None
    try:
        _ = stages.final
    except UnsupportedError as error:
        stopped_by = str(error)
    return {"passes": [dataclasses.asdict(run) for run in stages.pass_log], "passes_stopped_by": stopped_by}


def _operator_counts(graph: ir.Graph) -> Counter[str]:
    return Counter(node.op.name for node in graph.walk())


def _refused(target: str, error: ExportError) -> dict[str, Any]:
    lacks = [dataclasses.asdict(refusal) for refusal in getattr(error, "refusals", ())]
    return {"target": target, "accepts": False, "message": str(error), "lacks": lacks}


def _verdict(stages: Stages, target: str) -> dict[str, Any]:
    """A target accepts the model if the whole export succeeds."""
    try:
        other = stages.for_target(target)
        _ = other.artifact
    except ExportError as error:
        return _refused(target, error)
    before, after = _operator_counts(stages.optimized), _operator_counts(other.legal)
    composites = [name for name in before if ir.OPS[name].composite]
    expanded = {name: before[name] - after[name] for name in composites if after[name] < before[name]}
    return {"target": target, "accepts": True, "nodes": after.total(), "expands": expanded, "lacks": []}


def _measure(stages: Stages, meter: Meter) -> dict[str, Any]:
    graph, captured = stages.optimized, stages.captured
    names = value_names(graph)
    inputs: list[dict[str, Any]] = [
        {"name": slot.name, "value": names[value], "role": slot.role, "type": str(value.type)}
        | {"elements": meter.elements(value.shape), "bytes": meter.bytes(value)}
        for slot, value in zip(captured.inputs, graph.inputs, strict=True)
    ]
    stored = {
        value for value, row in zip(graph.inputs, inputs, strict=True) if row["role"] not in CALLER_ROLES
    }
    nodes = [
        _node(node, names, stored, meter) | {"live_bytes": live}
        for node, live in zip(graph.nodes, meter.live_bytes(graph), strict=True)
    ]
    fusions = fusion_groups(graph, names, meter)
    peak = max(nodes, key=lambda node: node["live_bytes"], default={"live_bytes": 0, "name": None})
    totals = {
        **_sums(nodes),
        "parameters": sum(row["elements"] for row in inputs if row["role"] == Role.PARAMETER),
        "weight_bytes": sum(map(meter.bytes, stored)),
        "input_bytes": sum(row["bytes"] for row in inputs if row["role"] in CALLER_ROLES),
        "constant_bytes": sum(meter.bytes(node.output) for node in graph.walk() if node.is_a("constant")),
        "peak_activation_bytes": peak["live_bytes"],
        "peak_at": peak["name"],
        "fusion_bytes_saved": sum(group["bytes_saved"] for group in fusions),
    }
    parts = ("weight_bytes", "input_bytes", "constant_bytes", "peak_activation_bytes")
    return {
        "totals": totals | {"peak_bytes": sum(totals[part] for part in parts)},
        "inputs": inputs,
        "outputs": [
            {"name": slot.name, "value": names[value], "role": slot.role, "type": str(value.type)}
            for slot, value in zip(captured.outputs, graph.outputs, strict=True)
        ],
        "operators": _operators(nodes),
        "modules": _modules(nodes, inputs),
        "nodes": nodes,
        "removed": _removed(stages.lowered, graph),
        "fusions": sorted(fusions, key=lambda group: -group["bytes_saved"]),
        "caveats": list(meter.caveats),
    }


def _node(node: ir.Node, names: dict[ir.Value, str], stored: set[ir.Value], meter: Meter) -> dict[str, Any]:
    work, origin, is_view = meter.work(node), node.origin, node.has(Trait.VIEW)
    weights = stored.intersection(map(storage_of, node.inputs))
    return {
        "name": names[node.outputs[0]] if node.outputs else "",
        "operator": node.op.name,
        "view": is_view,
        "inputs": [names[value] for value in node.inputs],
        "outputs": [names[value] for value in node.outputs],
        "type": ", ".join(str(value.type) for value in node.outputs),
        "module": origin.module,
        "backward": origin.backward,
        "aten": origin.aten,
        "source": f"{origin.file}:{origin.line}" if origin.file else "",
        "flops": work.total,
        "matrix_flops": work.matrix,
        "weight_bytes": 0 if is_view else sum(map(meter.bytes, weights)),
        "activation_bytes": meter.bytes_made(node),
    }


def _sums(nodes: Sequence[dict[str, Any]]) -> dict[str, Any]:
    keys = ("flops", "matrix_flops", "activation_bytes")
    return {"nodes": len(nodes), **{key: sum(node[key] for node in nodes) for key in keys}}


def _operators(nodes: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    by_operator = defaultdict(list)
    for node in nodes:
        by_operator[node["operator"]].append(node)
    rows = [{"operator": name, **_sums(members)} for name, members in by_operator.items()]
    return sorted(rows, key=lambda row: (-row["flops"], -row["nodes"]))


def _lineage(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _modules(nodes: Iterable[dict[str, Any]], inputs: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row for each module with its submodules, in order of first use. Tied weights count once."""
    members: dict[str, list[dict[str, Any]]] = defaultdict(list, {"": []})
    weights: Counter[str] = Counter()
    for node in nodes:
        for path in _lineage(node["module"]):
            members[path].append(node)
    for weight in inputs:
        if weight["role"] not in CALLER_ROLES:
            owner = (
                weight["name"].rpartition(".")[0] if weight["role"] in (Role.PARAMETER, Role.BUFFER) else ""
            )
            for path in _lineage(owner):
                weights[path] += weight["bytes"]
                members.setdefault(path, [])
    order = {path: at for at, path in enumerate(members)}
    return [
        {
            "module": path,
            "depth": len(_lineage(path)) - 1,
            **_sums(members[path]),
            "weight_bytes": weights[path],
        }
        for path in sorted(members, key=lambda path: [order[ancestor] for ancestor in _lineage(path)])
    ]


def _removed(lowered: ir.Graph, optimized: ir.Graph) -> list[dict[str, Any]]:
    """The aten operators of which no computation is left, and why."""

    def computing(graph: ir.Graph) -> dict[ir.Origin, None]:
        return {
            node.origin: None for node in graph.nodes if not (node.has(Trait.VIEW) or node.is_a("constant"))
        }

    unfolded = computing(passes.rewrite(lowered, fold, again=True))
    needed, kept = computing(passes.remove_dead_code(lowered)), computing(optimized)
    counts: Counter[tuple[str, str, str]] = Counter()
    for origin in computing(lowered):
        if origin not in kept:
            why = "unused" if origin not in needed else "simplified" if origin in unfolded else "folded"
            counts[why, origin.aten, f"{origin.file}:{origin.line}" if origin.file else ""] += 1
    return [
        {"why": why, "aten": aten, "source": source, "count": count}
        for (why, aten, source), count in sorted(counts.items(), key=lambda entry: (entry[0][0], -entry[1]))
    ]
