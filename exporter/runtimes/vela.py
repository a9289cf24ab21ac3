"""Compiles an `ethos-u` artifact with Arm's compiler Vela, and reads its estimates. Nothing is run."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass, field

from exporter._support.scratch import ScratchFolder
from exporter.artifact.contents import Artifact
from exporter.errors import RuntimeFailure, UsageError

from .toolchains import locate, run_program
from .tosa_reference import serialize

DEFAULT_ACCELERATOR = "ethos-u55-128"
_INTEGERS_ONLY = "specification_version=1.0 profiles=pro_int level=8k"


@dataclass(frozen=True)
class NpuProgram:
    """What Vela made of a program. The memory and the cycles are its estimates, for its default system.

    Attributes:
        accelerator: The configuration, such as "ethos-u55-128".
        npu_operators: How many of Vela's operators run on the NPU.
        cpu_operators: How many are left to the processor.
        memory: The bytes that are used of each kind of memory.
        cycles: The cycles of one call.
        files: Vela's command stream and its summary, by name.
    """

    accelerator: str
    npu_operators: int
    cpu_operators: int
    memory: dict[str, int]
    cycles: int
    files: dict[str, bytes] = field(repr=False)

    def __str__(self) -> str:
        total = self.npu_operators + self.cpu_operators
        memory = ", ".join(f"{size / 1024:,.1f} KiB of {kind}" for kind, size in self.memory.items())
        return (
            f"Vela for {self.accelerator}: {self.npu_operators} of {total} operators on the NPU "
            f"({self.npu_operators / max(total, 1):.0%}), {memory}, {self.cycles:,} cycles"
        )


def compile_with_vela(artifact: Artifact) -> NpuProgram:
    options = artifact.manifest.options or {}
    if options.get("target") != "ethos-u":
        raise UsageError('Vela takes a program that was exported with target="ethos-u"')
    accelerator = options["target_options"].get("accelerator", DEFAULT_ACCELERATOR)
    vela, serialized = locate("vela"), serialize(artifact, _INTEGERS_ONLY)
    with ScratchFolder("vela") as folder:
        (folder / "model.tosa").write_bytes(serialized)
        words = [
            "model.tosa",
            f"--accelerator-config={accelerator}",
            "--output-dir=out",
            "--output-format=raw",
        ]
        printed = run_program(
            [*vela.command("vela"), *words], cwd=folder, environment=vela.environment, name="Vela"
        )
        files = {path.name: path.read_bytes() for path in sorted((folder / "out").glob("*"))}
    counts = dict(re.findall(r"(NPU|CPU) operators = (\d+)", printed))
    summary = next((data for name, data in files.items() if name.endswith(".csv")), None)
    if len(counts) < 2 or summary is None:
        raise RuntimeFailure(f"Vela gave no summary: {printed.strip()[-300:]}")
    figures = next(csv.DictReader(summary.decode().splitlines()))
    kinds = {
        "SRAM": "sram",
        "DRAM": "dram",
        "on-chip flash": "on_chip_flash",
        "off-chip flash": "off_chip_flash",
    }
    memory = {kind: round(float(figures[f"{key}_memory_used"]) * 1024) for kind, key in kinds.items()}
    used = {kind: size for kind, size in memory.items() if size}
    return NpuProgram(
        accelerator,
        int(counts["NPU"]),
        int(counts["CPU"]),
        used,
        round(float(figures["cycles_total"])),
        files,
    )
