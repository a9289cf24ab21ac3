"""Exports the training step of a 70B Llama from the meta device, and has XLA partition it. Nothing is run.

python -m tools.benchmark_sharding [--layers N] [--sharding PLAN]
"""

from __future__ import annotations

import argparse
import resource
import time

import torch
import transformers

import exporter
from exporter.debugging.inspection.partition import partition

MESH = {"data": 8, "model": 8}
BATCH, LENGTH = 64, 2048
_SIZES = {
    "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8,
    "vocab_size": 128256, "max_position_embeddings": 8192,
}  # fmt: skip


def report(what: str, started: float) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{what}: {time.perf_counter() - started:.0f} s, with a peak of {peak:.1f} GiB so far", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--sharding", default="fsdp")
    settings = parser.parse_args()
    config = transformers.LlamaConfig.from_dict(
        _SIZES | {"num_hidden_layers": settings.layers, "use_cache": False}
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
        batch = {name: torch.zeros(BATCH, LENGTH, dtype=torch.int64) for name in ("input_ids", "labels")}
    count, optimizer = sum(each.numel() for each in model.parameters()), torch.optim.AdamW(model.parameters())
    print(f"{count / 1e9:.1f} billion parameters; with AdamW's state, {12 * count / 2**30:.1f} GiB")
    started = time.perf_counter()
    program = exporter.export_train_step(
        model, None, optimizer, (), kwargs=batch, mesh=MESH, sharding=settings.sharding
    )
    report(f"exported {len(program.text) >> 20} MiB of text", started)
    started = time.perf_counter()
    found = partition(program.artifact)
    report(f"partitioned and compiled; {found['devices']}", started)
    for name, size in found["memory_per_device"].items():
        print(f"{name:20}{size / 2**30:10.1f} GiB on each device")
    for row in found["collectives"]:
        print(f"{row['name']:20}{row['bytes'] / 2**30:10.1f} GiB in {row['count']}")


if __name__ == "__main__":
    main()
