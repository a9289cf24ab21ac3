import html
import itertools
import json
import random
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from exporter import ir
from exporter.compiler.options import ExportOptions
from exporter.compiler.stages import Stages
from exporter.debugging.inspection import listing, render_page, survey
from exporter.debugging.inspection.costs import Meter
from exporter.debugging.inspection.views import element_of
from exporter.frontend.capture import capture_forward, capture_gradients


def stages_of(model, *args, capture=capture_forward, dynamic=None):
    return Stages(capture(model, args, None, dynamic), ExportOptions("stablehlo"))


def graph_of(*args, **options):
    return survey(stages_of(*args, **options), [])["graph"]


@pytest.mark.parametrize("gradients", [False, True])
def test_matrix_flops_equal_pytorchs_own_count(gradients):
    layers = nn.Conv2d(4, 6, 3, stride=2), nn.ConvTranspose2d(6, 2, 2, stride=2), nn.Linear(8, 5)
    model, x = nn.Sequential(*layers), torch.randn(3, 4, 9, 9)
    with FlopCounterMode(display=False) as counter:
        output = model(x)
        if gradients:
            output.sum().backward()
    graph = graph_of(model, x, capture=capture_gradients if gradients else capture_forward)
    assert graph["totals"]["matrix_flops"] == counter.get_total_flops()


def test_attention_is_counted_at_the_examples_own_sizes():
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x)

    graph = graph_of(attend, torch.randn(1, 2, 7, 4), dynamic=[{0: "batch", 2: "length"}])
    assert graph["totals"]["matrix_flops"] == 2 * (2 * 2 * 7 * 7 * 4)
    assert graph["outputs"][0]["type"] == "f32[batch,2,length,4]"


def test_a_counted_loop_is_multiplied_out_and_any_other_is_flagged():
    matrix, meter = ir.TensorType((3, 3), ir.DType.F32), Meter({})
    counted = ir.build(lambda x: ir.for_loop(5, lambda _, it: it @ it, [x]), [matrix])
    assert (meter.work(counted.nodes[-1]).matrix, meter.caveats) == (5 * 54, {})
    endless = ir.build(
        lambda x: ir.while_loop(lambda it: ir.reduce_sum(it) < 9, lambda it: it @ it, [x]), [matrix]
    )
    assert meter.work(endless.nodes[-1]).matrix == 54 and "counted once" in next(iter(meter.caveats))


def test_memory_counts_a_tied_weight_once_and_a_view_not_at_all():
    inner = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Flatten(0), nn.Unflatten(0, (4, 8)), nn.Tanh())
    model = nn.Sequential(inner, nn.Linear(8, 8, bias=False))
    model[1].weight = inner[0].weight
    graph = graph_of(model, torch.randn(4, 8))
    keys = "weight_bytes", "activation_bytes", "peak_activation_bytes", "peak_bytes"
    assert [graph["totals"][key] for key in keys] == [256, 3 * 128, 2 * 128, 256 + 128 + 2 * 128]
    modules = {it["module"]: (it["flops"], it["weight_bytes"]) for it in graph["modules"]}
    assert modules.items() >= {"": (1056, 256), "0": (544, 256), "0.0": (512, 256), "1": (512, 0)}.items()


def test_a_view_keeps_its_storage_alive():
    def model(x):
        corner = x.exp()[:1]
        return x.sin().cos(), corner

    assert graph_of(model, torch.ones(10))["totals"]["peak_activation_bytes"] == 3 * 40


def test_what_was_removed_and_why():
    def model(x):
        return x.sin() + x.sin() + torch.arange(3.0).exp()

    removed = {(it["aten"], it["why"], it["count"]) for it in graph_of(model, torch.ones(3))["removed"]}
    assert removed >= {("aten.exp.default", "folded", 1), ("aten.sin.default", "simplified", 1)}
    assert "aten.add.Tensor" not in {aten for aten, _, _ in removed}


def test_a_fusion_group_has_its_formula_and_its_traffic():
    (group,) = graph_of(lambda x, b: torch.tanh(x.T + b) * 2, torch.ones(3, 5), torch.ones(3))["fusions"]
    assert group["formula"] == [f"{group['results'][0]}[i0, i1] = tanh(%x[i1, i0] + %b[i1]) * 2"]
    assert (group["bytes_apart"], group["bytes_fused"]) == (132 + 120 + 120, 132)


def test_batch_norm_fuses_with_its_activation():
    (group,) = graph_of(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()).eval(), torch.ones(2, 3, 5))["fusions"]
    assert group["operators"] == ["batch_norm", "maximum"] and "%0.running_var[i1]" in "".join(
        group["formula"]
    )
    assert group["bytes_saved"] == 2 * 120


def random_view(x, rng):
    axis, size = rng.randrange(x.rank), x.numel
    first = rng.choice([it for it in range(1, size + 1) if size % it == 0])
    second = rng.choice([it for it in range(1, size + 1) if size // first % it == 0])
    return rng.choice([
        lambda: ir.reshape(x, (first, second, size // first // second)),
        lambda: ir.reshape(x, (first, size // first)),
        lambda: ir.transpose(x, rng.sample(range(x.rank), x.rank)),
        lambda: ir.reverse(x, [axis]),
        lambda: ir.slice_axis(x, axis, x.shape[axis] // 3, x.shape[axis], rng.choice([1, 2])),
        lambda: ir.broadcast(x, (2, *(3 if it == 1 else it for it in x.shape))),
    ])()  # fmt: skip


@pytest.mark.parametrize("seed", range(40))
def test_index_expressions_name_the_element_that_the_interpreter_reads(seed):
    rng, array = random.Random(seed), np.arange(24).reshape(2, 3, 1, 4)
    graph = ir.build(
        lambda x: random_view(random_view(random_view(x, rng), rng), rng),
        [ir.TensorType(array.shape, ir.DType.I64)],
    )
    (expected,) = ir.interpret(graph, [array])
    loops = {f"i{axis}": grid for axis, grid in enumerate(np.indices(expected.shape))}
    source, index = element_of(graph.outputs[0], tuple(loops))
    assert source is graph.inputs[0]
    assert (array[tuple(eval(expression, loops) for expression in index)] == expected).all()


def test_listings_use_the_users_size_names_and_the_tables_value_names():
    stages = stages_of(lambda x: nn.functional.hardswish(x).flatten(), torch.ones(4, 3), dynamic=[{0: "n"}])
    assert "f32[n,3] = aten.hardswish" in listing(stages, "aten") and "f32[3*n]" in listing(stages, "aten")
    for node in survey(stages, [])["graph"]["nodes"]:
        assert f"{node['name']}: {node['type']} = {node['operator']}(" in listing(stages, "optimized")


PROBE = """<script>
const boxes = () => [...document.querySelectorAll("main g:not(.open) > rect")];
const seen = { first: boxes().length };
find("#close-all").click();
seen.closed = boxes().map((it) => it.nextSibling.textContent);
find("main .closed > rect").dispatchEvent(new Event("click"));
seen.clicked = boxes().length;
find("#open-all").click();
seen.places = boxes().map((it) => it.getBoundingClientRect())
  .map((it) => [it.left, it.top, it.right, it.bottom]);
search("tanh");
seen.details = find("#details").textContent;
document.body.appendChild(document.createElement("pre")).textContent = JSON.stringify(seen);
</script>"""


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.sides = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        return sum(side(x) for side in self.sides) * x


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_picture_in_a_browser(tmp_path):
    model, name = nn.Sequential(), "</script><b>&amp;"
    model.add_module(name, Branches())
    model.add_module("last", nn.Linear(3, 1))
    data = survey(stages_of(model, torch.ones(2, 3), capture=capture_gradients), ["stablehlo"])
    (page := tmp_path / "page.html").write_text(render_page("title", data) + PROBE, encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.findall(r"<pre>(.*)</pre>", dom)[-1]))
    assert {"input", f"▸ {name}", "last: linear", "▸ (backward)"} <= set(seen["closed"])
    assert len(seen["closed"]) < seen["clicked"] < len(seen["places"])
    assert len(seen["places"]) >= sum(node["flops"] > 0 for node in data["graph"]["nodes"])
    for (left, top, right, bottom), other in itertools.combinations(seen["places"], 2):
        assert right <= other[0] or other[2] <= left or bottom <= other[1] or other[3] <= top
    assert f"{name}.sides.0.1" in seen["details"] and "aten.tanh" in seen["details"]
