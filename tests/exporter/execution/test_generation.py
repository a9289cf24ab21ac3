"""Generators give the tokens of transformers' own `generate`."""

import concurrent.futures
import functools
import warnings

import numpy as np
import pytest
import torch
import transformers

import exporter
from conformance.suites.models import sweeps
from conformance.suites.models.build import build
from exporter.errors import Recompiled
from exporter.execution.generation.choice import probabilities
from exporter.execution.generation.settings import Settings
from exporter.runtimes import get_runtime


@functools.cache
def exported(name, target="onnx", **sizes):
    model = sweeps.build(name)[0] if "/" in name else build(name)[0]
    program = exporter.export_generator(model, **{"max_length": 32, "chunk": 4, **sizes}, target=target)
    return model, program, program.compile()


def prompt(*lengths):
    tokens = torch.randint(
        3, 60, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(sum(lengths))
    )
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": tokens * mask, "attention_mask": mask}


def assert_same_tokens(model, generator, inputs, **settings):
    assert generator.generate(**inputs, **settings).tolist() == model.generate(**inputs, **settings).tolist()


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(("llama", target) for target in ("stablehlo", "onnx", "linalg", "tosa")),
        *(
            (name, "onnx")
            for name in ("gpt2", "mistral", "mixtral", "t5", "bart", "causal/mamba2", "causal/gpt_neo")
        ),
        *((name, "stablehlo") for name in ("gemma2", "mamba", "t5")),
    ],
)
def test_prompts_of_any_length_and_padded_batches(name, target):
    model, program, generator = exported(name, target)
    with warnings.catch_warnings(action="error", category=Recompiled):
        for lengths in [(1,), (4,), (13,), (10, 1, 6)]:
            assert_same_tokens(model, generator, prompt(*lengths), max_new_tokens=7)
    if target == "onnx":
        assert exporter.check(program, model, prompt(5), steps=3).passed


def test_a_batch_runs_in_groups_of_the_exported_size_and_can_fill_the_cache():
    model, _, generator = exported("llama", batch_size=2)
    for lengths in [(3,), (9, 2, 5), (31, 30)]:
        assert_same_tokens(model, generator, prompt(*lengths), max_length=32, eos_token_id=None)


def test_the_way_to_read_a_prompt_follows_from_the_model():
    plans = {
        name: exported(name, target)[1].manifest
        for name, target in [("llama", "onnx"), ("causal/mamba2", "onnx"), ("mamba", "stablehlo")]
    }
    assert [(each.generation.chunk, each.generation.padded_until) for each in plans.values()] == [
        (4, 32),
        (4, 0),
        (1, 0),
    ]
    assert list(plans["mamba"].entries) == ["decode"]


def test_the_encoder_runs_once():
    entries = exported("t5")[1].manifest.entries
    assert "cache.cross_attention_cache.layers.1.keys" in entries["encode"].signature.updates
    used = [spec.name for spec in entries["decode"].inputs]
    assert not [name for name in used if name.startswith("encoder.") or "EncDecAttention.k" in name]


def test_a_decoder_prompt_after_an_encoder():
    model, _, generator = exported("t5")
    assert_same_tokens(
        model, generator, prompt(6), decoder_input_ids=prompt(5)["input_ids"], max_new_tokens=4
    )


@functools.cache
def whisper():
    model = build("whisper")[0]
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=1, eos_token_id=2, pad_token_id=2, max_length=10, is_multilingual=True,
        lang_to_id={"<|en|>": 90, "<|de|>": 91, "<|fr|>": 92}, task_to_id={"transcribe": 93, "translate": 94},
        no_timestamps_token_id=95, forced_decoder_ids=[[1, None], [2, 93]], suppress_tokens=[7, 8],
    )  # fmt: skip
    return model, exporter.export_generator(model, target="onnx")


@pytest.mark.parametrize(
    "settings",
    [{}, {"language": "german"}, {"language": ["en", "fr"], "task": "translate", "max_new_tokens": 5}],
)
def test_whisper_makes_its_own_prompt(settings):
    model, program = whisper()
    assert_same_tokens(
        model, program.compile(), {"input_features": build("whisper")[1]["input_features"]}, **settings
    )


def test_whisper_ends_rows_apart_and_refuses_what_it_lacks():
    model, program = whisper()
    generator, features = (
        program.compile(),
        3 * torch.randn(3, 16, 24, generator=torch.Generator().manual_seed(1)),
    )
    for token in set(model.generate(features)[:, 1:].flatten().tolist()) - {2}:
        assert_same_tokens(
            model, generator, {"input_features": features}, eos_token_id=token, pad_token_id=token
        )
    assert exporter.check(program, model, features, steps=2).passed
    with pytest.raises(exporter.UsageError, match="return_timestamps"):
        generator.generate(features, return_timestamps=True)
    with pytest.raises(exporter.UsageError, match="cut a longer recording"):
        generator.generate(features.repeat(1, 1, 2))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_length": 15},
        {"max_new_tokens": 12, "eos_token_id": list(range(3, 25)), "pad_token_id": 1},
        {"max_new_tokens": 12, "eos_token_id": list(range(3, 60)), "min_new_tokens": 4},
        {"max_new_tokens": 12, "eos_token_id": list(range(3, 60)), "min_length": 12},
        {"max_new_tokens": 20, "repetition_penalty": 0.3},
        {"max_new_tokens": 20, "repetition_penalty": 0.1, "no_repeat_ngram_size": 2},
        {
            "max_new_tokens": 6,
            "suppress_tokens": list(range(40)),
            "begin_suppress_tokens": list(range(50, 96)),
        },
        {"max_new_tokens": 6, "forced_eos_token_id": 9, "num_beams": 1, "use_cache": True},
        {"max_new_tokens": 9, "repetition_penalty": 0.1, "encoder_no_repeat_ngram_size": 1},
        {"max_new_tokens": 6, "do_sample": True, "top_k": 1},
    ],
)
def test_settings_have_the_meaning_that_transformers_gives_them(settings):
    model, _, generator = exported("llama")
    assert_same_tokens(model, generator, prompt(7, 3), **settings)


def test_bad_words_a_forced_first_token_and_a_mask_that_is_left_out():
    model, _, generator = exported("llama")
    usual = model.generate(**prompt(5), max_new_tokens=4)[0].tolist()
    assert_same_tokens(model, generator, prompt(5), max_new_tokens=4, bad_words_ids=[usual[5:7], [usual[8]]])
    assert_same_tokens(model, generator, prompt(1), max_new_tokens=4, forced_bos_token_id=5)
    assert_same_tokens(model, generator, {"input_ids": prompt(6, 2)["input_ids"]}, max_new_tokens=4)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(0.6, 0, 1, 0), (1, 7, 1, 0), (1.5, 20, 0.7, 0), (1, 0, 0, 0), (1, 0, 0.9, 0.2)],
)
def test_sampling_draws_from_the_distribution_of_transformers(temperature, top_k, top_p, min_p):
    scores = logits = 2 * torch.randn(1, 50, generator=torch.Generator().manual_seed(0))
    for warp in [
        transformers.TemperatureLogitsWarper(float(temperature)), transformers.TopKLogitsWarper(top_k or 50),
        transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p),
    ]:  # fmt: skip
        scores = warp(None, scores)
    settings = Settings(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    np.testing.assert_allclose(probabilities(logits[0].numpy(), settings), scores.softmax(-1)[0], atol=1e-6)


def test_a_seed_repeats_the_draws_and_the_models_config_is_followed():
    model = build("llama")[0]
    model.generation_config.update(do_sample=True, temperature=2.0, max_new_tokens=9, eos_token_id=None)
    generator = exporter.export_generator(model, max_length=32, chunk=1, target="onnx").compile()
    draws = [generator.generate(**prompt(3), seed=seed).tolist() for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2] and len(draws[0][0]) == 12
    assert_same_tokens(model, generator, prompt(3), do_sample=False)


def test_streams_have_caches_of_their_own():
    _, _, generator = exported("llama")
    prompts = [{name: tensor.numpy() for name, tensor in prompt(length).items()} for length in (3, 9, 6, 2)]
    generate = functools.partial(generator.generate, max_new_tokens=8, eos_token_id=None)
    alone = [generate(**each)[0, -8:].tolist() for each in prompts]
    streams = [generator.stream(**each, max_new_tokens=8, eos_token_id=None) for each in prompts]
    assert np.array(list(zip(*streams, strict=True)))[..., 0].T.tolist() == alone
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: generate(**each)[0, -8:].tolist(), prompts * 5)) == alone * 5


def test_a_streamer_gets_what_transformers_would_give_it():
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    model, _, generator = exported("llama")
    generator.generate(**prompt(3), max_new_tokens=3, streamer=(ours := Streamer()))
    model.generate(**prompt(3), max_new_tokens=3, streamer=(theirs := Streamer()))
    assert ours == theirs


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_beams": 2}, "does not implement num_beams=2"),
        ({"max_new_token": 2}, "did you mean max_new_tokens"),
        ({"logits_processor": [len]}, "does not implement logits_processor"),
        ({"generation_config": transformers.GenerationConfig(do_sample=True, typical_p=0.5)}, "typical_p"),
        ({"temperature": 0.5}, "pass do_sample=True"),
        ({"do_sample": True, "top_p": 2}, "top_p"),
        ({"max_new_tokens": 28}, "ask for at most 27"),
        (prompt(32), "the prompt has 32 tokens"),
        ({"attention_mask": torch.tensor([[1, 1, 1, 1, 0]])}, "on the left"),
        ({"attention_mask": torch.ones(1, 4)}, r"in the shape \[1, 5\]"),
        ({"input_ids": torch.ones(1, 5)}, "must hold integers"),
        ({"input_ids": torch.full((1, 5), 96)}, "input_ids"),
    ],
)
def test_what_cannot_be_done_is_an_error(keywords, message):
    with pytest.raises(exporter.UsageError, match=message):
        exported("llama")[2].generate(**prompt(5) | keywords)


def test_a_config_that_asks_for_too_much_is_an_error():
    model = build("llama")[0]
    model.generation_config.update(num_beams=3, length_penalty=2.0, max_length=30, eos_token_id=None)
    generator = exporter.export_generator(model, max_length=12, chunk=1, target="onnx").compile()
    with pytest.raises(exporter.UsageError, match=r"config sets num_beams=3.*pass num_beams=1"):
        generator.generate(**prompt(5))
    with pytest.raises(exporter.UsageError, match="has not ended at the generator's max_length=12"):
        generator.generate(**prompt(5), num_beams=1)


@pytest.mark.parametrize("target", ["onnx", "stablehlo"])
def test_a_full_cache_is_refused_until_it_is_reset(target):
    _, _, generator = exported("llama", target)
    ones = torch.ones(1, 1, dtype=torch.int64)
    first, *_ = [generator["decode"](ones, ones)["logits"] for _ in range(32)]
    with pytest.raises(exporter.InvalidValue, match="cache of 32 tokens is full"):
        generator["decode"](ones, ones)
    with pytest.raises(exporter.UsageError, match="call reset"):
        generator["decode"](ones, ones)
    generator.reset()
    assert torch.equal(generator["decode"](ones, ones)["logits"], first)


@pytest.mark.parametrize("target", ["onnx", "stablehlo"])
def test_a_step_leaves_the_cache_where_it_is(target):
    _, program, generator = exported("llama", target, max_length=4096)
    assert "cache.layers.0.keys" not in program.artifact.weights
    ones, addresses = torch.ones(1, 4, dtype=torch.int64), set()
    for _ in range(3):
        generator["prefill"](ones, ones, torch.tensor(3))
        generator["decode"](ones[:, :1], ones[:, :1])
        handle = generator._weights.handles["cache.layers.0.keys"]
        addresses.add(handle.data_ptr() if target == "onnx" else handle.unsafe_buffer_pointer())
    assert len(addresses) == 1
    if target == "onnx":
        assert (
            "Expand (reshape"
            not in program.entry("decode").text.partition('cache.layers.0.values.updated" =')[2]
        )
    else:
        compiled = generator._loaded["decode"][1]._compiled(()).executable.hlo_modules()[0].to_string()
        assert "f32[1,2,4096,8]{3,2,1,0} copy(" not in compiled and "f32[1,2,2,4096,8]" not in compiled


class LosesWrites:
    """From a place on, the second layer's values stay as they were, a little."""

    def compile(self, folder, options):
        artifact = exporter.load(folder).artifact
        executable = get_runtime(None, "onnx").load(artifact, {})
        (place,) = [
            at for at, spec in enumerate(artifact.manifest.outputs) if spec.of == "cache.layers.1.values"
        ]

        def run(arrays):
            results = executable(arrays)
            results[place][:, :, 20] *= 0.99
            return results

        return run


def test_the_check_finds_a_stale_cache_that_the_tokens_do_not_show():
    model, program, _ = exported("llama")
    assert_same_tokens(model, program.compile(LosesWrites()), prompt(22), max_new_tokens=4)
    report = exporter.check(program, model, runtime=LosesWrites(), steps=1)
    assert report.verdict == "wrong" and all("a long prompt" in row.name for row in report.failures)


def test_a_tie_between_all_tokens_is_no_false_alarm():
    model = build("llama")[0]
    with torch.no_grad():
        model.lm_head.weight.copy_(model.lm_head.weight[:1] + 1e-8 * torch.randn_like(model.lm_head.weight))
    assert exporter.check(exporter.export_generator(model, max_length=24, target="onnx"), model).passed


def test_a_model_in_bfloat16_passes_its_check():
    model = build("llama", "bfloat16")[0]
    program = exporter.export_generator(model, max_length=16)
    assert (
        exporter.check(program, model, steps=2).passed
        and "dtype=torch.float32" in program.manifest.notices[0]
    )


@pytest.mark.parametrize(
    ("make", "sizes", "error", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, exporter.UsageError, "Linear cannot generate"),
        (lambda: build("llama")[0], {"max_length": 0}, exporter.UsageError, "at least 2"),
        (lambda: build("llama")[0], {"max_source_length": 8}, exporter.UsageError, "with an encoder"),
        (
            lambda: sweeps.build("causal/openai-gpt")[0],
            {"max_length": 16},
            exporter.UnsupportedError,
            "fixed size",
        ),
        (lambda: sweeps.build("causal/moshi")[0], {"max_length": 16}, exporter.UnsupportedError, "differ"),
        (lambda: build("gpt2")[0].train(), {"max_length": 16}, exporter.UnsupportedError, r"call \.eval\(\)"),
    ],
)
def test_a_model_that_cannot_be_a_generator_is_refused(make, sizes, error, message):
    with pytest.raises(error, match=message):
        exporter.export_generator(make(), **sizes)
