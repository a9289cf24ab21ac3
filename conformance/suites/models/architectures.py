"""The built-in architectures, with the settings that make each one small."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

VOCABULARY = 96
IMAGE_SIZE = 32
CLASSIFIER_IMAGE_SIZE = 64
MEL_BINS, FRAMES = 16, 24


@dataclass(frozen=True)
class Architecture:
    family: str
    model_class: str
    inputs: tuple[str, ...]  # Keys of `build.INPUTS`.
    settings: dict[str, Any]
    package: str = "transformers"


def _tiny(family: str, inputs: str, **base: Any) -> Any:
    def declare(model_class: str, *, takes: str = inputs, **settings: Any) -> Architecture:
        return Architecture(family, model_class, tuple(takes.split()), base | settings)

    return declare


_STACK = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_BLOCKS = {**_STACK, "intermediate_size": 48}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = {**_TOKENS, "max_position_embeddings": 32}
_GROUPED = {**_TEXT, **_BLOCKS, "num_key_value_heads": 2}
_PATCHES = {"image_size": IMAGE_SIZE, "patch_size": 8}
_SEQ2SEQ = {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48,
    "encoder_attention_heads": 4, "decoder_attention_heads": 4, "decoder_start_token_id": 1,
}  # fmt: skip
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
_WAVE = {
    "conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3),
    "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2,
}  # fmt: skip

_encoder = _tiny("text", "input_ids attention_mask", **_TEXT)
_decoder = _tiny("text", "input_ids attention_mask", **_GROUPED)
_step = _tiny("cached", "next_token past_key_values", **_TEXT)
_experts = _tiny("experts", "input_ids attention_mask", **_GROUPED)
_seq2seq = _tiny("encoder-decoder", "input_ids attention_mask decoder_input_ids", **_TOKENS)
_vision = _tiny("vision", "pixel_values")
_audio = _tiny("audio", "input_values")
_multimodal = _tiny("multimodal", "input_ids attention_mask pixel_values")

ARCHITECTURES: dict[str, Architecture] = {
    "bert": _encoder("BertForMaskedLM", **_BLOCKS),
    "roberta": _encoder("RobertaForSequenceClassification", **_BLOCKS),
    "albert": _encoder("AlbertModel", **_BLOCKS, embedding_size=16),
    "distilbert": _encoder("DistilBertForQuestionAnswering", **_STACK, hidden_dim=48),
    "electra": _encoder("ElectraForPreTraining", **_BLOCKS, embedding_size=16),
    "deberta-v2": _encoder(
        "DebertaV2Model", **_BLOCKS, relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"]
    ),
    "mpnet": _encoder("MPNetModel", **_BLOCKS),
    "gpt2": _encoder("GPT2LMHeadModel", **_STACK),
    "gptj": _encoder("GPTJForCausalLM", **_STACK, rotary_dim=4),
    "gpt-neox": _encoder("GPTNeoXForCausalLM", **_BLOCKS),
    "opt": _encoder("OPTForCausalLM", **_STACK, ffn_dim=48, word_embed_proj_dim=16),
    "bloom": _encoder("BloomForCausalLM", **_STACK),
    "falcon": _encoder("FalconForCausalLM", **_STACK),
    "llama": _decoder("LlamaForCausalLM"),
    "mistral": _decoder("MistralForCausalLM", sliding_window=4),
    "qwen3": _decoder("Qwen3ForCausalLM", head_dim=8),
    "gemma2": _decoder("Gemma2ForCausalLM", head_dim=8, sliding_window=4, query_pre_attn_scalar=8),
    "phi3": _decoder("Phi3ForCausalLM"),
    "mamba": _encoder(
        "MambaForCausalLM", takes="input_ids", hidden_size=16, num_hidden_layers=1, state_size=4
    ),
    "gpt2-step": _step("GPT2LMHeadModel", **_STACK),
    "llama-step": _step("LlamaForCausalLM", **_BLOCKS, num_key_value_heads=2),
    "mixtral": _experts("MixtralForCausalLM", num_local_experts=4, num_experts_per_tok=2),
    "qwen2-moe": _experts(
        "Qwen2MoeForCausalLM",
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
    ),
    "t5": _seq2seq("T5ForConditionalGeneration", **_T5),
    "bart": _seq2seq("BartForConditionalGeneration", **_SEQ2SEQ, max_position_embeddings=32),
    "pegasus": _seq2seq("PegasusForConditionalGeneration", **_SEQ2SEQ, max_position_embeddings=32),
    "resnet": _vision("ResNetForImageClassification", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
    "convnext": _vision("ConvNextForImageClassification", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "mobilenet-v1": _vision("MobileNetV1ForImageClassification", depth_multiplier=0.03),
    "regnet": _vision(
        "RegNetForImageClassification", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], groups_width=8
    ),
    "vit": _vision("ViTForImageClassification", **_BLOCKS, **_PATCHES),
    "dinov2": _vision("Dinov2Model", **_STACK, image_size=48, patch_size=8),
    "swin": _vision(
        "SwinModel", image_size=IMAGE_SIZE, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4
    ),
    "segformer": _vision(
        "SegformerForSemanticSegmentation",
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        patch_sizes=[7, 3],
        strides=[4, 2],
        mlp_ratios=[2, 2],
        hidden_sizes=[8, 16],
        num_attention_heads=[1, 2],
        decoder_hidden_size=16,
    ),
    "clip": _multimodal(
        "CLIPModel", text_config=_TEXT | _BLOCKS, vision_config=_BLOCKS | _PATCHES, projection_dim=16
    ),
    "whisper": _audio(
        "WhisperForConditionalGeneration",
        takes="input_features decoder_input_ids",
        **_TOKENS,
        **_SEQ2SEQ,
        num_mel_bins=MEL_BINS,
        max_source_positions=FRAMES // 2,
        max_target_positions=16,
    ),
    "wav2vec2": _audio("Wav2Vec2ForCTC", **_BLOCKS, **_WAVE),
    "hubert": _audio("HubertForSequenceClassification", **_BLOCKS, **_WAVE, feat_extract_norm="layer"),
}

_CLASSIFIERS: dict[str, dict[str, Any]] = {
    "resnet18": {}, "densenet121": {}, "squeezenet1_1": {}, "mobilenet_v3_small": {}, "efficientnet_b0": {},
    "shufflenet_v2_x0_5": {}, "regnet_y_400mf": {}, "convnext_tiny": {}, "swin_t": {},
    "vit_b_32": {"image_size": CLASSIFIER_IMAGE_SIZE},
}  # fmt: skip
ARCHITECTURES |= {
    name: Architecture("torchvision", name, ("x",), settings, "torchvision")
    for name, settings in _CLASSIFIERS.items()
}
