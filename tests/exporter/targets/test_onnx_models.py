"""PyTorch models through the ONNX target."""

import json

import onnx
import onnxruntime
import pytest
import safetensors.numpy
import torch

import exporter


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(20, 8)
        self.mix = torch.nn.Linear(8, 8)
        self.norm = torch.nn.LayerNorm(8)
        self.head = torch.nn.Linear(8, 20, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.embedding(ids)
        heads = self.mix(x).unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.head(self.norm(x + mixed.transpose(1, 2).flatten(2)))


def run_from_the_manifest(folder, given):
    """What a vendor would write, with nothing of ours."""
    manifest = json.loads((folder / "manifest.json").read_text())
    values = safetensors.numpy.load_file(folder / "weights.safetensors")
    feeds = {it["name"]: given.get(it["role"], values.get(it["name"])) for it in manifest["inputs"]}
    session = onnxruntime.InferenceSession(folder / manifest["module"])
    results = session.run([it["name"] for it in manifest["outputs"]], feeds)
    return {
        it.get("of") or "output": torch.from_numpy(x)
        for it, x in zip(manifest["outputs"], results, strict=True)
    }


@pytest.mark.parametrize("export", [exporter.export, exporter.export_gradients])
def test_a_saved_artifact_runs_in_plain_onnxruntime(export, tmp_path):
    torch.manual_seed(0)
    model, folder = Tagger().eval(), tmp_path / "artifact"
    sizes = {"ids": {0: "batch", 1: "length"}}
    export(model, (torch.randint(20, (2, 5)),), target="onnx", dynamic_shapes=sizes).save(folder)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    for shape in ((1, 1), (3, 7)):
        ids, cotangent = torch.randint(20, shape), torch.randn(*shape, 20)
        expected = {"output": model(ids)}
        if export is exporter.export_gradients:
            weights = dict(model.named_parameters())
            expected |= zip(
                weights, torch.autograd.grad(expected["output"], [*weights.values()], cotangent), strict=True
            )
        actual = run_from_the_manifest(folder, {"input": ids.numpy(), "cotangent": cotangent.numpy()})
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
