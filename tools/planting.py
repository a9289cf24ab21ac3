"""Plants a fault in this process, by wrapping a registered rule."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from exporter.frontend.lowering.registry import RULES, aten, overloads

# Gets `rule`, which runs the true rule with any named arguments replaced, and the arguments by name.
Mutation = Callable[[Callable[..., Any], Any], Any]
# A table, a key, and names for the rule's leading positional arguments.
Site = tuple[dict[Any, Any], Any, Sequence[str]]


@dataclass(frozen=True)
class Fault:
    name: str
    place: str  # "lowering", "passes" or "text", as blame names them.
    sites: Callable[[], list[Site]]
    mutation: Mutation
    target: str = "stablehlo"  # Where to look for it. Only an emitter's fault is bound to it.
    gradients_only: bool = False

    def planted(self) -> contextlib.AbstractContextManager[None]:
        """While this is open, every export in the process has the fault."""
        return self._wrapped(self.mutation)

    def watched(self, on_use: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """Exports stay right, and report when they reach the place of the fault."""

        def report(rule: Callable[..., Any], _: Any) -> Any:
            on_use()
            return rule()

        return self._wrapped(report)

    @contextlib.contextmanager
    def _wrapped(self, mutation: Mutation) -> Iterator[None]:
        sites = [site for site in self.sites() if site[1] in site[0]]
        if not sites:
            raise LookupError(f"the rule that {self.name} is planted in no longer exists")
        with contextlib.ExitStack() as stack:
            for table, key, names in sites:
                # A table refuses a second entry for a key, so the entry is swapped in the dict beneath.
                stack.callback(dict.__setitem__, table, key, table[key])
                dict.__setitem__(table, key, _wrap(table[key], names, mutation))
            yield


def _wrap(entry: Any, names: Sequence[str], mutation: Mutation) -> Any:
    if dataclasses.is_dataclass(entry) and not isinstance(entry, type):
        field = dataclasses.fields(entry)[0].name  # A rule's first field is its function.
        return dataclasses.replace(entry, **{field: _wrap(getattr(entry, field), names, mutation)})

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        def rule(**changes: Any) -> Any:
            leading = [changes.pop(name, given) for name, given in zip(names, args, strict=False)]
            return entry(*leading, *args[len(leading) :], **kwargs | changes)

        return mutation(rule, SimpleNamespace(**dict(zip(names, args, strict=False)), **kwargs))

    return wrapped


def in_lowering(name: str, operators: str, mutation: Mutation) -> Fault:
    """The arguments are named as in the aten operators' schemas."""

    def sites() -> list[Site]:
        found = overloads(*(functools.reduce(getattr, path.split("."), aten) for path in operators.split()))
        return [(RULES, op, [argument.name for argument in op._schema.arguments]) for op in found]

    return Fault(name, "lowering", sites, mutation, gradients_only="backward" in operators)


def _table(module: str, attribute: str | None) -> Any:
    names = vars(importlib.import_module(f"exporter.{module}"))
    return names[attribute] if attribute else names


def in_simplification(name: str, operation: str, mutation: Mutation) -> Fault:
    names = ("node", "x", "y", "z")
    return Fault(name, "passes", lambda: [(_table("passes.simplify", "_RULES"), operation, names)], mutation)


def in_pass(name: str, function: str, mutation: Mutation, target: str = "stablehlo") -> Fault:
    """`function` is a path under exporter. Its first argument is named x."""
    module, _, key = function.rpartition(".")
    return Fault(name, "passes", lambda: [(_table(module, None), key, ("x",))], mutation, target)


def in_stablehlo(name: str, operation: str, mutation: Mutation) -> Fault:
    names = ("e", "node", "x", "y")
    return Fault(name, "text", lambda: [(_table("targets.stablehlo", "RULES"), operation, names)], mutation)


def in_onnx(name: str, operation: str, mutation: Mutation) -> Fault:
    def sites() -> list[Site]:
        return [(_table("targets.onnx.table", "RULES"), operation, ("b", "x", "y"))]

    return Fault(name, "text", sites, mutation, "onnx")
