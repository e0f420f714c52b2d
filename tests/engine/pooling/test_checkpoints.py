"""What a sentence-transformers checkpoint asks for is done, or refused by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoTokenizer

from engine import DynamicInferenceEngine, ModelLoadError
from engine.models.files import find_folder
from engine.pooling.wordpiece import plain_wordpiece
from tests.encoders import MINILM, MS_MARCO, TEXTS, WORDS, mean_embeddings, reference_states, save_modules
from tests.engine.support import run_python
from tests.hub import local_hub

SIZE = 42


def load(model, **options):
    return DynamicInferenceEngine.from_pretrained(model, **{"device": "cpu", "num_threads": 1, **options})


def embed(model, texts=TEXTS, **options):
    with load(model) as engine:
        return engine.embed(texts, **options)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def model(tiny_embedder, tmp_path):
    return Path(shutil.copytree(tiny_embedder, tmp_path / "model"))


@pytest.fixture(scope="module")
def states(tiny_embedder):
    return reference_states(tiny_embedder, TEXTS)


def test_every_pooling_mode_in_the_order_of_the_switches(model, states):
    names = "lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens", "cls_token"
    save_modules(model, {f"pooling_mode_{name}": True for name in names}, after=())
    for ours, own in zip(embed(model), states, strict=True):
        weights = torch.arange(1.0, len(own) + 1)
        parts = own[0], own.amax(0), own.mean(0), own.sum(0) / len(own) ** 0.5, weights @ own / weights.sum(), own[-1]
        np.testing.assert_allclose(ours, torch.cat(parts), atol=1e-4)


def test_dense_layer_norm_and_a_stored_size_from_the_hub(model, states, tmp_path, monkeypatch):
    torch.manual_seed(1)
    first = {"linear.weight": torch.randn(9, SIZE) / 6, "linear.bias": torch.randn(9)}
    second = {"linear.weight": torch.randn(7, 9), "residual.weight": torch.randn(7, 9)}
    norm = {"norm.weight": torch.randn(7), "norm.bias": torch.randn(7)}
    gelu = {"bias": False, "use_residual": True, "activation_function": "torch.nn.modules.activation.GELU"}
    after = [("Dense", {}, first), ("Dropout", {}, None), ("Dense", gelu, second), ("LayerNorm", {}, norm)]
    save_modules(model, {"pooling_mode": "cls"}, [*after, ("Normalize", None, None)], truncate_dim=5)
    vectors = functional.linear(torch.stack([own[0] for own in states]), *first.values()).tanh()
    vectors = functional.gelu(vectors @ second["linear.weight"].T) + vectors @ second["residual.weight"].T
    expected = functional.normalize(functional.layer_norm(vectors, [7], *norm.values()))[:, :5]
    with local_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.push("some/embedder", model)
        np.testing.assert_allclose(embed("some/embedder"), expected, atol=1e-4)


def test_prompts_are_put_first_and_can_be_left_out_of_the_pooling(model):
    prompts = {"query": "find this: ", "passage": "text: "}
    save_modules(model, {"include_prompt": False}, prompts=prompts, default_prompt_name="passage")
    passage, query, bare = reference_states(
        model, [prompt + WORDS for prompt in (prompts["passage"], "find this: ", "")]
    )
    with load(model) as engine:
        ours = [engine.embed(WORDS, **options) for options in ({}, {"prompt_name": "query"}, {"prompt": ""})]
    np.testing.assert_allclose(ours, mean_embeddings([passage[3:], query[4:], bare]), atol=1e-5)


def test_the_stated_length_and_lower_case(model):
    expected = mean_embeddings(reference_states(model, [WORDS], max_length=9))
    edit(model / "tokenizer_config.json", do_lower_case=False)
    save_modules(model, transformer={"max_seq_length": 9, "do_lower_case": True})
    np.testing.assert_allclose(embed(model, [WORDS.upper()]), expected, atol=1e-5)
    with load(model, max_seq_len=202) as engine:
        assert engine.pool([WORDS * 99])[0].prompt_length == 202


def test_a_cross_encoder_made_of_modules(model, states):
    weights = {"linear.weight": torch.ones(1, SIZE) / 9, "linear.bias": torch.zeros(1)}
    dense = {"activation_function": "torch.nn.modules.linear.Identity", "module_output_name": "scores"}
    save_modules(model, after=[("Dense", dense, weights)], model_type="CrossEncoder", activation_fn="torch.nn.Tanh")
    with load(model) as engine:
        (raw,), (activated,) = engine.rerank("a", ["b"], normalize=False), engine.rerank("a", ["b"])
    assert activated.score == pytest.approx(np.tanh(raw.score)) != raw.score


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"after": [("Router", None, None)]}, "Router, which is not supported"),
        ({"after": [("Dense", {}, None)]}, "2_Dense has no weights"),
        ({"after": [("Dense", {"bias": False}, {"linear.weight": torch.ones(2, 3)})]}, "do not fit together"),
        ({"after": [("Normalize", {"module_input_name": "token_embeddings"}, None)]}, "module_input_name"),
        ({"pooling": {"pooling_mode": "median"}}, "pooling_mode 'median'"),
        ({"transformer": {"query_length": 32}}, "query_length"),
        ({"transformer": {"transformer_task": "text-generation"}}, "transformer_task"),
        ({"transformer": {"modality_config": {"message": {}}}}, "modality_config 'message'"),
        ({"transformer": {"max_seq_length": "256"}}, "max_seq_length must be"),
        ({"model_type": "SparseEncoder"}, "SparseEncoder"),
        ({"model_type": "CrossEncoder"}, "gives 42 scores"),
        ({"model_type": "CrossEncoder", "activation_fn": "my.Activation"}, "activation 'my.Activation'"),
        ({"default_prompt_name": "absent"}, "default_prompt_name 'absent'"),
    ],
)
def test_what_we_lack_is_refused_by_name(model, settings, message):
    with pytest.raises(ModelLoadError, match=message):
        load(save_modules(model, **settings))


@pytest.mark.parametrize("content", ["", "{}", "[]", '[{"type": "x"}]', '[{"type": "x", "path": "../other"}]'])
def test_a_faulty_list_of_modules_is_named(model, content):
    (model / "modules.json").write_text(content)
    with pytest.raises(ModelLoadError, match=r"modules\.json"):
        load(model)


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_a_missing_tensor_is_named(model, backend):
    tensors = load_file(model / "model.safetensors")
    del tensors["encoder.layer.1.output.dense.bias"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, model / "model.safetensors")
    with pytest.raises(ModelLoadError, match=r"lacks the tensor encoder\.layer\.1\.output\.dense\.bias"):
        load(model, backend=backend)


@pytest.mark.parametrize(
    "options",
    [
        *({"speculation": "self"}, {"kv_cache_bytes": 2**20}, {"tool_format": "none"}, {"max_seq_len": 203}),
        *({"tensor_parallel_size": 2}, {"data_parallel_size": 2, "pooling": "cls"}, {"revision": "main"}),
        *({"backend": "cuda"}, {"quantization": "int8", "backend": "torch"}),
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_cannot_apply_is_refused_by_name(tiny_embedder, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        load(tiny_embedder, **options)


def test_a_draft_model_cannot_be_an_embedding_model(tiny_ids_model, tiny_embedder):
    with pytest.raises(ModelLoadError, match="is an embedding model"):
        load(tiny_ids_model, draft_model=tiny_embedder)


def test_waking_reads_new_weights_but_not_another_model(model):
    with load(model) as engine:
        before = engine.embed(WORDS)
        engine.sleep(2)
        tensors = {name: tensor * 1.1 for name, tensor in load_file(model / "model.safetensors").items()}
        save_file(tensors, model / "model.safetensors")
        edit(model / "sentence_bert_config.json", do_lower_case=True)
        with pytest.raises(ModelLoadError, match=r"another model.*lower_case"):
            engine.wake_up()
        edit(model / "sentence_bert_config.json", do_lower_case=False)
        engine.wake_up()
        after = engine.embed(WORDS)
    np.testing.assert_array_equal(after, embed(model, WORDS))
    assert np.abs(after - before).max() > 1e-3


def test_an_output_that_is_not_finite_fails_only_its_own_request(model):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors["embeddings.word_embeddings.weight"][7] = torch.nan
    save_file(tensors, model / "model.safetensors")
    for backend in ("cpu", "torch"):
        with load(model, backend=backend) as engine:
            results = engine.pool([[5, 6], [5, 7, 6], [5, 6, 8]])
        assert [result.finish_reason for result in results] == ["stop", "error", "stop"]
        assert "not finite" in results[1].error and results[1].output is None


@pytest.mark.parametrize(
    ("source", "changes", "is_plain"),
    [
        (MINILM, {}, True),
        (MS_MARCO, {}, True),
        (MINILM, {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False}, True),
        (MINILM, {"truncation_side": "left"}, False),
        (MINILM, {"sep_token": "[MASK]"}, False),
        (MS_MARCO, {"additional_special_tokens": ["<query>"]}, False),
    ],
)
def test_the_plain_tokenizer_is_transformers_own_or_absent(source, changes, is_plain, tmp_path):
    for path in find_folder(source).glob("*token*.json"):
        shutil.copy(path, tmp_path)
    edit(tmp_path / "tokenizer_config.json", **changes)
    plain = plain_wordpiece(tmp_path)
    assert (plain is not None) == is_plain
    if is_plain:
        reference = AutoTokenizer.from_pretrained(tmp_path)
        reference("a")  # which clears the padding and truncation that the file has
        assert json.loads(plain.backend_tokenizer.to_str()) == json.loads(reference.backend_tokenizer.to_str())
        for name in ("model_max_length", "model_input_names", "truncation_side", "all_special_ids"):
            assert getattr(plain, name) == getattr(reference, name)


def test_a_bert_starts_without_transformers(tiny_embedder):
    program = f"""
import sys, engine
with engine.DynamicInferenceEngine.from_pretrained({tiny_embedder!r}, device="cpu") as embedder:
    print(embedder.embed(["a"]).shape, "transformers" in sys.modules)
"""
    assert run_python("-c", program).strip() == "(1, 42) False"
