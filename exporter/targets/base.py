"""What a target is: a translation of the IR into files."""

from __future__ import annotations

import abc
import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from exporter import ir
from exporter._support.settings import Option, Options, parse_options
from exporter.artifact.contents import Content
from exporter.artifact.mesh import Sharding
from exporter.departures import Departure
from exporter.passes import Pass
from exporter.passes.limits import Limits
from exporter.passes.rewrite import Rewritten


@dataclass
class Entry:
    """The function to emit. The graph's inputs carry their manifest names."""

    graph: ir.Graph
    output_names: Sequence[str]
    # Values of the inputs that are to be stored in the module, and so are not entry arguments.
    embedded: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Result index -> name of the input that it replaces, whose memory the runtime may reuse.
    updates: Mapping[int, str] = field(default_factory=dict)
    # Composites that the user asked to see whole, even where the target has no operator for them.
    keep: frozenset[str] = frozenset()
    # For one of several entries, whose own files will be renamed: by name, the files that they all add to.
    shared_files: dict[str, Any] | None = None
    # The devices along each axis, and by name how the arguments and the results are split over them.
    mesh: Mapping[str, int] | None = None
    shardings: Mapping[str, Sharding] = field(default_factory=dict)


class Target(abc.ABC):
    name: str
    module_file: str = "model.mlir"
    # The file that `Program.text` and `-o -` give. If `emit` makes no such file, they give the module.
    text_file: str = "model.mlir"
    # Whether a forward program stores its read-only weights in the module without being asked.
    embeds_weights: bool = False
    # Whether a composite that `supports` declines can still be emitted whole, on request.
    wraps_composites: bool = False
    # Whether a size may depend on data. If not, a data-dependent axis is padded to its upper bound.
    has_data_dependent_sizes: bool = False
    # The target's dtypes, ranks and layout. `supports` and `emit` see narrowed dtypes; `rewrite` may not.
    limits: Limits = Limits()
    # Whether embedded weights reach the passes as `stored` nodes, so that work on them is done at export.
    folds_weights: bool = False
    # Whether a quantised model's weights become constants, so that its layers can be made of integers alone.
    inlines_levels: bool = False
    # The size up to which `quantize="int8"` uses the levels of a weight.
    largest_weight_level: int = 127
    # Whether `emit` writes an entry's mesh and shardings.
    shards: bool = False
    # The settings that `target_options` may hold, and their values.
    declared_options: Sequence[Option[Any]] = ()
    options: Options = Options({}, {})

    @functools.cached_property
    def format(self) -> str:
        """The manifest's `target`, which chooses the runtimes. A subclass of a target keeps its parent's."""
        names = [vars(ancestor)["name"] for ancestor in type(self).__mro__ if "name" in vars(ancestor)]
        return names[-1] if names else self.name

    def with_options(self, given: Mapping[str, object]) -> Target:
        """A copy of the target with these `target_options`. Raises UsageError for a bad name or value."""
        configured = copy.copy(self)
        configured.options = parse_options(self.name, given, self.declared_options, kind="target")
        return configured

    def lacks_for(self, departure: Departure) -> str:
        """An operation or a dtype that the departure needs and that this target may not use, if any."""
        return ""

    def early_passes(self) -> list[Pass]:
        """The target's own passes that run before legalisation. They take and give ordinary IR."""
        return []

    def late_passes(self, keep: frozenset[str]) -> list[Pass]:
        """The target's own passes between legalisation and `emit`. They may bring in internal operations.

        `keep` names the composites that the user wants whole.
        """
        return []

    @abc.abstractmethod
    def supports(self, node: ir.Node) -> bool:
        """Whether `emit` can translate this node, given its attributes, shapes and dtypes."""

    def rewrite(self, node: ir.Node) -> Rewritten:
        """Build other IR for an unsupported node, or return None to use the operation's own expansion."""
        return None

    def why_not(self, node: ir.Node) -> str:
        """The reason for refusing an unsupported node, where its name and types do not say enough."""
        return ""

    def notices(self, graph: ir.Graph) -> list[str]:
        """What the user should know about this legal graph, one line each."""
        return []

    @abc.abstractmethod
    def emit(self, entry: Entry) -> dict[str, Content]:
        """Print the graph, and give the files by name. The guards on sizes are frozen by now."""
