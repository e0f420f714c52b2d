"""Every encoder against transformers."""

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import DynamicInferenceEngine, PoolingParams
from engine.models.files import MODEL_WEIGHTS, find_folder
from engine.pooling.encoders.padding import similar_lengths
from engine.pooling.tokens import TextEncoder
from tests.encoders import (
    MINILM,
    MS_MARCO,
    TEXTS,
    WORDS,
    mean_embeddings,
    reference_logits,
    reference_states,
    save_encoder,
    save_modules,
    wordpiece,
)
from tests.engine.support import INSTRUCTION_SETS

OWN_FAMILIES = {
    "bert": {},
    "xlm-roberta": {"pad_token_id": 0},
    "mpnet": {},
    "distilbert": {"hidden_dim": 75},
}
DECODER = {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": None}


def load(model, **options):
    return DynamicInferenceEngine.from_pretrained(model, **{"device": "cpu", "num_threads": 1, **options})


def scores(engine, query, documents, **options):
    return [score for _, score in sorted(engine.rerank(query, documents, **options))]


def test_minilm_matches_transformers():
    expected = mean_embeddings(reference_states(find_folder(MINILM, MODEL_WEIGHTS), TEXTS, max_length=256))
    with load(MINILM) as engine:
        assert (engine.task, engine.max_seq_len, engine.embedding_size) == ("embed", 256, 384)
        assert engine.stats().backend == "cpu"
        np.testing.assert_allclose(engine.embed(TEXTS), expected, atol=1e-5)


def test_ms_marco_matches_transformers():
    query, documents = "why are there tides?", TEXTS[:5]
    with load(MS_MARCO) as engine:
        expected = reference_logits(find_folder(MS_MARCO, MODEL_WEIGHTS), query, documents)
        np.testing.assert_allclose(scores(engine, query, documents), expected, atol=1e-4)
        assert engine.rerank(query, documents, top_n=1)[0].position == expected.argmax()


@pytest.mark.parametrize("family", OWN_FAMILIES)
def test_our_encoders_run_the_family(family, tmp_path):
    """One checkpoint serves as a cross-encoder and, with modules that pool, as an embedding model."""
    model = save_encoder(tmp_path, family, classifier=True, **OWN_FAMILIES[family])
    expected = reference_logits(model, WORDS, TEXTS).sigmoid()
    with load(model) as engine:
        np.testing.assert_allclose(scores(engine, WORDS, TEXTS), expected, atol=1e-5)
    expected = mean_embeddings(reference_states(save_modules(model), TEXTS))
    for backend in ("cpu", "torch"):
        with load(model, backend=backend) as engine:
            np.testing.assert_allclose(engine.embed(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_an_embedding_has_the_same_bits_in_any_batch(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TIDELOOP_CPU_ISA", name)
    model = save_modules(save_encoder(tmp_path, "mpnet", hidden_size=80, num_attention_heads=2))
    with load(model, num_threads=3) as engine, load(model, max_batch_size=1) as alone:
        together = engine.embed(TEXTS)
        np.testing.assert_array_equal(together, alone.embed(TEXTS))
    np.testing.assert_allclose(together, mean_embeddings(reference_states(model, TEXTS)), atol=1e-5)


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"quantization": "w8a8"}])
def test_narrow_weights_stay_close(tiny_embedder, options):
    with load(tiny_embedder, **options) as narrow, load(tiny_embedder) as exact:
        difference = np.abs(narrow.embed(TEXTS) - exact.embed(TEXTS)).max()
    assert 0 < difference < 0.03


@pytest.mark.parametrize(
    ("family", "options", "loader"),
    [
        ("bert", {"hidden_act": "relu"}, transformers.AutoModel),
        ("t5", {"d_ff": 75, "d_kv": 8}, transformers.AutoModelForTextEncoding),
    ],
)
def test_other_encoders_run_through_transformers(family, options, loader, tmp_path):
    model = save_modules(save_encoder(tmp_path, family, loader=loader, **options))
    texts = [*TEXTS, WORDS * 3 + "too"]  # which is padded together with its neighbour
    with load(model) as engine:
        assert engine.stats().backend == "transformers"
        expected = mean_embeddings(reference_states(model, texts, loader))
        np.testing.assert_allclose(engine.embed(texts), expected, atol=1e-5)


def test_a_decoder_embeds_by_its_last_token_when_asked(tmp_path):
    model = save_encoder(tmp_path, "qwen3", loader=transformers.AutoModelForCausalLM, **DECODER)
    texts = [*TEXTS, WORDS * 3 + "too"]
    expected = np.stack([states[-1] for states in reference_states(model, texts)])
    with load(model, pooling="lasttoken") as engine:
        np.testing.assert_allclose(engine.embed(texts), expected, atol=1e-4)
    with load(save_modules(model, {"pooling_mode_lasttoken": True}, after=())) as engine:
        np.testing.assert_allclose(engine.embed(texts), expected, atol=1e-4)


@pytest.mark.parametrize(("family", "options"), [("electra", {}), ("qwen3", DECODER)])
def test_other_cross_encoders_run_through_transformers(family, options, tmp_path):
    model = save_encoder(tmp_path, family, classifier=True, **options)
    with load(model) as engine:
        ours = scores(engine, WORDS, TEXTS, normalize=False)
    np.testing.assert_allclose(ours, reference_logits(model, WORDS, TEXTS), atol=1e-4)


@pytest.fixture(scope="module")
def pairs():
    return TextEncoder(wordpiece(), 2, lower_case=False)


@settings(max_examples=150)
@given(first=st.integers(1, 12), second=st.integers(1, 12), limit=st.integers(5, 24))
def test_a_pair_is_cut_as_the_tokenizer_cuts_it(pairs, first, second, limit):
    texts = [" ".join(WORDS.split()[:count]) for count in (first, second)]
    expected = wordpiece()(*texts, truncation="longest_first", max_length=limit)
    assert pairs.encode(texts, limit, PoolingParams()) == (expected.input_ids, expected.token_type_ids)


@given(st.lists(st.integers(1, 99), max_size=30))
def test_groups_hold_every_sequence_and_little_padding(lengths):
    groups = similar_lengths(lengths, 0.1)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for own in ([lengths[index] for index in group] for group in groups):
        assert own[0] == max(own) and own[0] * len(own) <= 1.1 * sum(own)
