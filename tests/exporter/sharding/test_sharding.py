"""Programs that are split over a mesh give eager's results, on simulated devices and in two processes."""

import json
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import exporter
from exporter.debugging.inspection.partition import partition
from exporter.errors import ArtifactError, RuntimeUnavailable, UsageError

MESH = {"data": 2, "model": 2}
PLANS = ("data", "fsdp", "tensor")


def llama(**sizes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 128} | sizes
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    return transformers.LlamaForCausalLM(config).eval()


def batch():
    tokens = torch.randint(3, 128, (4, 6), generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens, "labels": tokens.clone()}


def mlp():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.ReLU(), torch.nn.Linear(12, 3)).eval()


def shardings(program):
    return {spec.name: spec.sharding for spec in (*program.manifest.inputs, *program.manifest.outputs)}


def training_step(plan, model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return exporter.export_train_step(
        model, None, optimizer, (), kwargs=batch(), mesh=MESH, sharding=plan
    ), optimizer


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("export", [exporter.export, exporter.export_gradients])
def test_llama_under_each_plan(export, plan):
    model = llama()
    program = export(model, (), batch(), mesh=MESH, sharding=plan)
    report = exporter.check(program, model, (), batch())
    assert report.passed, str(report)
    assert any("4 simulated CPU devices" in note for note in report.notes)
    wanted = {"data": (), "fsdp": ((), ("data", "model")), "tensor": ((), ("model",))}[plan]
    assert shardings(program)["model.layers.0.mlp.down_proj.weight"] == wanted
    assert shardings(program)["input_ids"][0][0] == "data"


@pytest.mark.parametrize("plan", PLANS)
def test_three_steps_of_adamw(plan):
    program, optimizer = training_step(plan, model := llama())
    report = exporter.check(program, model, (), batch(), optimizer=optimizer, steps=3)
    assert report.passed and len(report.losses) == 3, str(report)
    found, name = shardings(program), "model.layers.1.self_attn.q_proj.weight"
    assert found[name] == found[f"{name}.updated"] == found[f"optimizer.{name}.exp_avg_sq"]


def test_fsdp_leaves_each_device_a_quarter():
    program, _ = training_step("fsdp", llama(num_hidden_layers=1))
    whole = sum(array.nbytes for array in program.artifact.weights.values())
    found = partition(program.artifact)
    assert 0.25 * whole <= found["memory_per_device"]["arguments"] < 0.3 * whole
    assert "all-gather" in {row["name"] for row in found["collectives"]}


def test_a_generator_splits_its_heads(tmp_path):
    model = llama()
    model.config.use_cache = model.generation_config.use_cache = True
    program = exporter.export_generator(
        model, max_length=16, chunk=4, batch_size=2, mesh=MESH, sharding="tensor"
    )
    caches = {spec.sharding for spec in program.manifest.weights if spec.name.endswith(".keys")}
    assert caches == {(("data",), ("model",), (), ())}
    assert exporter.check(program, model).passed
    program.save(tmp_path / "a")
    inputs = {"input_ids": batch()["input_ids"][:2], "max_new_tokens": 6}
    generator = exporter.load(tmp_path / "a").compile()
    for _ in range(2):
        assert generator.generate(**inputs).tolist() == model.generate(**inputs).tolist()


def test_the_first_pattern_that_matches_counts():
    model, x = mlp(), torch.randn(4, 5, 8)
    wish = {"input": ("data", None, None), "2.weight": (None, ("model", "data")), "*.weight": ("model", None)}
    program = exporter.export(model, (x,), mesh=MESH, sharding=wish)
    found = shardings(program)
    assert (found["0.weight"], found["2.weight"], found["0.bias"]) == (
        (("model",), ()),
        ((), ("model", "data")),
        (),
    )
    assert exporter.check(program, model, (x,)).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"sharding": {"2.weight": ("model", None)}},
            r"dimension 0 of 2.weight is 3, which 2 devices",
        ),
        (
            {"sharding": {"0.weight": ("rows", None)}},
            "split over 'rows', but the mesh's axes are data, model",
        ),
        ({"sharding": {"*.wieght": ("model", None)}}, r"'\*.wieght' matches no tensor"),
        ({"sharding": {"0.weight": ("model",)}}, "has 2 dimensions"),
        ({"sharding": {"0.weight": ("model", "model")}}, "twice"),
        ({"sharding": {"0.weight": "model"}}, "must be a tuple"),
        ({"sharding": "data", "target": "onnx"}, "onnx has no sharding"),
        ({"sharding": "data", "mesh": None}, "needs a mesh"),
        ({"sharding": "data", "mesh": {'a"': 2}}, "plain name"),
        ({"sharding": "data", "dynamic_shapes": ({0: "batch"},)}, "has a dynamic size"),
        ({"sharding": "tensor"}, "tensor-parallel plan"),
        ({}, "needs a sharding"),
    ],
)
def test_a_bad_sharding_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        exporter.export(mlp(), (torch.ones(4, 8),), **{"mesh": MESH, **options})


def test_another_runtime_and_a_damaged_manifest_are_refused(tmp_path):
    program = exporter.export(mlp(), (torch.ones(4, 8),), mesh=MESH, sharding="data")
    with pytest.raises(RuntimeUnavailable, match="one device"):
        program.compile("iree")
    program.save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"mesh": {"data": 3}}))
    with pytest.raises(ArtifactError, match="do not divide"):
        exporter.load(tmp_path)


def test_a_meta_model_maps_a_sharded_checkpoint(tmp_path):
    real = llama()
    real.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    with torch.device("meta"):
        model = llama()
    exporter.load_weights(model, tmp_path / "saved")
    with open("/proc/self/maps") as maps:
        spans = [
            range(*(int(end, 16) for end in line.split()[0].split("-")))
            for line in maps
            if str(tmp_path) in line
        ]
    assert len(spans) > 2 and all(any(x.data_ptr() in span for span in spans) for x in model.parameters())
    exporter.export(model, (), batch(), mesh=MESH, sharding="fsdp").save(tmp_path / "a")
    assert exporter.check(exporter.load(tmp_path / "a"), real, (), batch()).passed


PROCESS = """
import sys, jax, numpy, exporter
folder, address, rank = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
step = exporter.load(folder + "/a").compile()
x = numpy.load(folder + "/x.npy")
losses = [float(step(x, labels=x[:, :3])) for _ in range(3)]
step.save(f"{folder}/after{rank}")
print(step.notes[0], losses, sep="\\n")
"""


def test_two_processes_train_together(tmp_path):
    model, x, loss_fn = mlp(), torch.randn(4, 8), torch.nn.functional.mse_loss
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    exporter.export_train_step(
        model, loss_fn, optimizer, (x,), x[:, :3].clone(), mesh=MESH, sharding="fsdp"
    ).save(tmp_path / "a")
    np.save(tmp_path / "x.npy", x.numpy())
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, "-c", PROCESS, str(tmp_path), address]
    processes = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        printed = [process.communicate(timeout=180)[0].splitlines() for process in processes]
    finally:
        for process in processes:
            process.kill()
    wanted = []
    for _ in range(3):
        optimizer.zero_grad()
        wanted.append((loss := loss_fn(model(x), x[:, :3])).item())
        loss.backward()
        optimizer.step()
    for rank, (*_, note, losses) in enumerate(printed):
        assert "4 of jax's cpu devices in 2 processes" in note
        assert json.loads(losses) == pytest.approx(wanted, rel=1e-5)
        weight = exporter.load(tmp_path / f"after{rank}").artifact.weights["0.weight"]
        np.testing.assert_allclose(weight, model[0].weight.detach(), atol=1e-6)
