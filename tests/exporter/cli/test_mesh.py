"""`--mesh` and `--sharding`."""

import json

MODEL = """
model = torch.nn.Linear(8, 6, bias=False).eval()
example_inputs = (torch.randn(4, 8),)
sharding = {"input": (None, "model"), "weight": (None, "model")}
"""


def test_the_model_file_gives_the_sharding(cli, model_file):
    result = json.loads(cli(model_file(MODEL), "--mesh", "model=2", "--json").out)
    assert result["check"]["passed"] and result["inputs"][1]["sharding"] == [[], ["model"]]


def test_inspect_shows_memory_and_collectives(cli, model_file):
    found = json.loads(cli("inspect", path := model_file(MODEL), "--mesh", "model=2", "--json").out)[
        "partition"
    ]
    assert found["memory_per_device"]["arguments"] == (4 * 4 + 6 * 4) * 4
    assert found["collectives"] == [{"name": "all-reduce", "count": 1, "bytes": 4 * 6 * 4}]
    assert "all-reduce" in cli("inspect", path, "--mesh", "model=2").out


def test_trace_runs_on_the_mesh(cli, model_file):
    ended = cli("trace", model_file(MODEL), "--mesh", "data=2", "--sharding", "fsdp")
    assert ended.code == 0 and "no node diverges" in ended.out


def test_a_malformed_mesh(cli, model_file):
    assert cli(model_file(MODEL), "--mesh", "data=2,data=2").code == 2
