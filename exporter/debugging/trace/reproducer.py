"""A few nodes and their operands, as a model file of their own."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, fx

from exporter.checking.check import check
from exporter.checking.compare import WRONG
from exporter.compiler.stages import Stages
from exporter.errors import ExportError, UsageError
from exporter.execution.program import Program
from exporter.frontend import torch_private
from exporter.frontend.capture import capture_forward

from .native import Check
from .nodes import origin_of
from .probe import Probe

_MARK = '"""Written by export-mlir trace'
_TAIL = """

# The operands that eager PyTorch had at this point of the model.
example_inputs = load_file(Path(__file__).with_name("inputs.safetensors"))
"""


@dataclass
class Reproducer:
    function: str  # The source of `model`.
    inputs: dict[str, Tensor]

    @classmethod
    def of(cls, probe: Probe, nodes: Sequence[fx.Node]) -> Reproducer | None:
        """The last of the nodes is the result. None if they hold a branch or a loop."""
        if any(
            node.target is not operator.getitem and not isinstance(node.target, torch_private.OpOverload)
            for node in nodes
        ):
            return None
        run, inputs, lines = probe.replay(), {}, []

        def spell(item: object) -> str:
            item = run.number(item)
            if isinstance(item, fx.Node):
                if item not in nodes:
                    inputs[item.name] = (
                        run.values[item].resolve_conj().clone(memory_format=torch.contiguous_format)
                    )
                return item.name
            if isinstance(item, (list, tuple)):
                return f"[{', '.join(map(spell, item))}]"
            if isinstance(item, (float, complex)) and not math.isfinite(abs(item)):
                return f"{type(item).__name__}({str(item)!r})"
            return repr(str(item)) if isinstance(item, torch.device) else repr(item)

        for node in run:
            if node in nodes and node.target is operator.getitem:
                lines.append(f"{node.name} = {node.args[0]}[{node.args[1]}]")
            elif node in nodes:
                arguments = [
                    *map(spell, node.args),
                    *(f"{key}={spell(value)}" for key, value in node.kwargs.items()),
                ]
                lines += [
                    f"# {str(origin_of(node))!r}",
                    f"{node.name} = torch.ops.{node.target}({', '.join(arguments)})",
                ]
            if node is nodes[-1]:
                break
        body = "".join(f"    {line}\n" for line in (*lines, f"return {nodes[-1].name}"))
        return cls(
            f"def model({', '.join(inputs)}):\n{body}".replace(
                "ops.aten.view.default", "ops.aten.reshape.default"
            ),
            inputs,
        )

    def exported(self, probe: Probe) -> tuple[Program, Check]:
        """An ordinary export of the reproducer, and its check."""
        names: dict[str, Any] = {"torch": torch}
        exec(self.function, names)
        options = dataclasses.replace(probe.stages.options, keep_f32=(), mesh=None, sharding=None)
        program = Program.of(Stages(capture_forward(names["model"], (), self.inputs), options))
        return program, lambda runtime, given: check(
            program, names["model"], (), self.inputs, runtime=runtime, options=given
        )

    def fails(self, probe: Probe) -> bool:
        """Whether the reproducer is wrong on the same runtime."""
        try:
            return self.exported(probe)[1](probe.runtime, probe.options).verdict == WRONG
        except ExportError:
            return False

    def write(self, folder: Path) -> Path:
        file = folder / "model.py"
        if (
            folder.exists()
            and any(path.name != "upstream" for path in folder.iterdir())
            and not (file.is_file() and file.read_bytes().startswith(_MARK.encode()))
        ):
            raise UsageError(f"{folder} holds other files, so the reproducer is not written there")
        folder.mkdir(parents=True, exist_ok=True)
        imports = "from pathlib import Path\n\nimport torch\nfrom safetensors.torch import load_file\n"
        safetensors.torch.save_file(self.inputs, folder / "inputs.safetensors")
        file.write_text(
            f'{_MARK}: the nodes that diverge."""\n\n{imports}\n\n{self.function}{_TAIL}', encoding="utf-8"
        )
        return file
