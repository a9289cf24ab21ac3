import pytest
import torch
from safetensors.torch import load_file, save_file

from exporter.errors import UsageError
from exporter.frontend.modelfile.checkpoints import load_weights

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 16, "num_key_value_heads": 2}
MODELS = {
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(**SIZES, image_size=4, patch_size=2)
    ),
    # With more than ten experts, sorting their names as text would misplace them.
    "mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**TEXT, num_local_experts=12)
    ),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**TEXT, tie_word_embeddings=True)
    ),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, vocab_size=16)),
}


def trained(kind):
    model = MODELS[kind]()
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


def assert_same(model, saved):
    def tensors(module):
        return module.state_dict() | dict(module.named_buffers())

    torch.testing.assert_close(tensors(model), tensors(saved), rtol=0, atol=0)


@pytest.mark.parametrize(("device", "shard_size"), [("cpu", "1GB"), ("meta", "2KB")])
@pytest.mark.parametrize("kind", MODELS)
def test_a_saved_folder_loads(tmp_path, kind, device, shard_size):
    saved = trained(kind)
    saved.save_pretrained(tmp_path, max_shard_size=shard_size)
    with torch.device(device):
        model = MODELS[kind]()
    assert load_weights(model, tmp_path) == []
    assert_same(model, saved)
    if kind == "llama":
        assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("kind", MODELS)
def test_a_wrapped_model_a_base_model_and_a_plain_state_dict_load(tmp_path, kind):
    saved = trained(kind)
    saved.save_pretrained(tmp_path)
    load_weights(wrapper := torch.nn.ModuleDict({"inner": MODELS[kind]().to("meta")}), tmp_path)
    assert_same(wrapper.inner, saved)
    load_weights(base := MODELS[kind]().base_model, tmp_path)
    assert_same(base, saved.base_model)
    for state in (saved.state_dict(), load_file(tmp_path / "model.safetensors")):
        torch.save(
            {"state_dict": {f"net.{name}": value for name, value in state.items()}}, tmp_path / "w.ckpt"
        )
        load_weights(model := MODELS[kind](), tmp_path / "w.ckpt")
        assert_same(model, saved)


@pytest.mark.parametrize("lost", ["experts.3.w1", "experts.3.w2", "layers.1.self_attn.q_proj"])
def test_a_lost_tensor_is_an_error(tmp_path, lost):
    trained("mixtral").save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    save_file(
        {name: value for name, value in state.items() if lost not in name}, tmp_path / "model.safetensors"
    )
    with pytest.raises(UsageError, match="does not fit the model"):
        load_weights(MODELS["mixtral"](), tmp_path)
