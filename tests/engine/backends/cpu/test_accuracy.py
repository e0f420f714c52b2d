"""SmolLM2 against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from engine import DynamicInferenceEngine, SamplingParams
from tests.checkpoints import load_reference, reference_greedy, reference_log_probs

TEXTS = [
    "Twice a day the sea climbs the harbour wall and then slides back, leaving the boats to lean in the mud. "
    "The fishermen plan their lives around it. They know that the highest tides come just after the new and the "
    "full moon, when the sun and the moon pull along one line, and that a strong wind from the west can add half a "
    "metre to what the printed tables promise. Visitors who park on the sand learn the same lesson more slowly.",
    'def median(values):\n    """Return the middle value of a list of numbers."""\n    ordered = sorted(values)\n'
    "    middle = len(ordered) // 2\n    if len(ordered) % 2 == 1:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n\nprint(median([3, 1, 4, 1, 5, 9, 2, 6]))\n",
    "To bake a simple loaf, mix 500 grams of flour with 10 grams of salt, 7 grams of dried yeast and 350 "
    "millilitres of warm water. Knead the dough for ten minutes, cover it, and leave it until it has doubled in "
    "size. Shape it, let it rise once more, and bake it at 230 degrees for about half an hour.",
]


@pytest.fixture(scope="module")
def texts(smollm):
    return AutoTokenizer.from_pretrained(smollm)(TEXTS)["input_ids"]


def transformers_scores(model, texts, dtype):
    reference = load_reference(model, dtype)
    return np.concatenate([reference_log_probs(reference, ids)[range(len(ids) - 1), ids[1:]] for ids in texts])


def our_scores(model, texts, **options):
    with DynamicInferenceEngine.from_pretrained(model, backend="cpu", **options) as engine:
        results = engine.generate(texts, SamplingParams(num_tokens_to_generate=0, return_log_probs=True))
    return np.concatenate([result.prompt_log_probs for result in results])


@pytest.fixture(scope="module")
def truth(smollm, texts):
    return transformers_scores(smollm, texts, torch.float32)


@pytest.fixture(scope="module")
def transformers_error(smollm, texts, truth):
    return np.abs(transformers_scores(smollm, texts, torch.bfloat16) - truth).mean()


@pytest.fixture(scope="module")
def greedy(smollm, texts):
    reference = load_reference(smollm)
    return [reference_greedy(reference, ids[:12], 16) for ids in texts]


def test_float32_greedy_tokens_equal_transformers(smollm, texts, greedy, instruction_set):
    with DynamicInferenceEngine.from_pretrained(smollm, backend="cpu", dtype="float32") as engine:
        results = engine.generate([ids[:12] for ids in texts], SamplingParams(top_k=1, num_tokens_to_generate=16))
    assert [result.generated_tokens for result in results] == greedy


def test_bfloat16_is_about_as_accurate_as_transformers_own(smollm, texts, truth, transformers_error, instruction_set):
    error = np.abs(our_scores(smollm, texts, dtype="bfloat16") - truth).mean()
    print(f"{instruction_set}: mean log-prob error {error:.4f}; transformers in bfloat16 {transformers_error:.4f}")
    assert error <= 1.25 * transformers_error


@pytest.mark.parametrize(("quantization", "most"), [("int8", 1.02), ("w8a8", 1.03), ("int4", 1.25)])
def test_fewer_bits_keep_perplexity_within_their_limits(smollm, texts, truth, quantization, most):
    """So few tokens leave about a percent to chance, which differs from one instruction set to the next."""
    ratio = np.exp(truth.mean() - our_scores(smollm, texts, quantization=quantization).mean())
    print(f"{quantization}: perplexity {ratio - 1:+.2%} over {len(truth)} tokens")
    assert ratio <= most
