import pytest
from transformers import AutoConfig

from deploy.export import export
from engine import DynamicInferenceEngine, SamplingParams
from engine.config import EngineConfig
from engine.models.checkpoint import Checkpoint
from engine.models.configuration import sequence_limit
from engine.models.rope_scaling import override_scaling
from tests.checkpoints import assert_matches, load_reference, random_prompts, reference_log_probs, save_tiny

SCORED = SamplingParams(top_k=1, num_tokens_to_generate=4, termination_id=-1, return_log_probs=True)
ORIGINAL = "original_max_position_embeddings"
YARN, LINEAR, DYNAMIC = ({"rope_type": kind, "factor": 4.0} for kind in ("yarn", "linear", "dynamic"))
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "head_dim": 16}


def configuration(family, stated, scaling):
    return AutoConfig.for_model(family, max_position_embeddings=stated, rope_scaling=scaling and dict(scaling))


@pytest.mark.parametrize(
    ("family", "stated", "scaling", "limit"),
    [
        ("qwen2", 32768, YARN | {ORIGINAL: 32768}, 131072),
        ("qwen2", 32768, {"type": "yarn", "factor": 4.0}, 131072),
        ("qwen3", 40960, YARN | {ORIGINAL: 32768}, 131072),
        ("gpt_oss", 131072, YARN | {"factor": 32.0, ORIGINAL: 4096}, 131072),
        ("olmo3", 65536, YARN | {"factor": 8.0, ORIGINAL: 8192}, 65536),
        ("olmo3", 8192, YARN | {"factor": 8.0, ORIGINAL: 8192}, 65536),
        ("qwen2", 2048, YARN | {ORIGINAL: 32768}, 2048),
        ("llama", 4096, LINEAR, 16384),
        ("gemma3_text", 131072, LINEAR | {"factor": 8.0}, 131072),
        ("llama", 131072, LLAMA3 | {"factor": 32.0, ORIGINAL: 8192}, 131072),
        ("llama", 8192, LLAMA3 | {ORIGINAL: 8192}, 32768),
        ("llama", 4096, DYNAMIC, 4096),
        ("llama", 4096, None, 4096),
    ],
)
def test_the_limit_is_extended_once(family, stated, scaling, limit):
    config = configuration(family, stated, scaling)
    assert sequence_limit(config, None) == sequence_limit(config, limit) == limit
    with pytest.raises(ValueError, match=f"limit is {limit}"):
        sequence_limit(config, limit + 1)


def test_a_long_stated_length_with_linear_scaling_is_extended_only_on_request():
    deepseek_coder = configuration("llama", 16384, LINEAR)
    assert [sequence_limit(deepseek_coder, wanted) for wanted in (None, 65536)] == [16384, 65536]


@pytest.mark.parametrize(
    ("family", "stated", "own", "given", "limit"),
    [
        ("qwen2", 32768, None, LINEAR, 131072),
        ("qwen3", 40960, None, LINEAR | {ORIGINAL: 32768}, 131072),
        ("llama", 16384, LINEAR, LINEAR | {"factor": 8}, 32768),
        ("llama", 16384, LINEAR, {"type": "default"}, 4096),
        ("gemma3_text", 32768, None, LINEAR, 131072),
        ("gemma3_text", 131072, LINEAR | {"factor": 8.0}, LINEAR | {"factor": 16}, 262144),
        ("qwen3", 40960, None, YARN | {ORIGINAL: 32768}, 131072),
        ("qwen2", 131072, YARN | {ORIGINAL: 32768}, YARN | {"factor": 2}, 65536),
        ("qwen2", 131072, YARN | {ORIGINAL: 32768}, {"type": "default"}, 32768),
    ],
)
def test_an_override_starts_from_the_original_length(family, stated, own, given, limit):
    override_scaling(config := configuration(family, stated, own), given)
    assert sequence_limit(config, None) == limit


@pytest.mark.parametrize(
    ("family", "scaling", "backend"),
    [
        ("llama", YARN, "cpu"),
        ("llama", YARN | {"beta_fast": 8, "attention_factor": 1.5}, "transformers"),
        ("llama", LINEAR, "torch"),
        ("llama", LLAMA3, "cpu"),
        ("olmo3", YARN, "auto"),
        ("gemma3_text", LINEAR, "transformers"),
    ],
)
def test_an_override_gives_the_model_that_states_it(family, scaling, backend, tmp_path):
    settings = {"max_position_embeddings": 32, "rope_theta": 500.0} | ({} if family == "llama" else LAYERS)
    plain = save_tiny(tmp_path / "plain", family, **settings)
    reference = load_reference(save_tiny(tmp_path / "scaled", family, rope_scaling=dict(scaling), **settings))
    exported = export(plain, tmp_path / "exported", rope_scaling=scaling, progress=False)
    for model, options in ((plain, {"rope_scaling": scaling}), (exported, {})):
        with DynamicInferenceEngine.from_pretrained(model, backend=backend, num_threads=1, **options) as engine:
            engine.sleep(2)
            engine.wake_up()
            assert engine.max_seq_len == 128
            assert_matches(engine.generate(random_prompts(5, 124), SCORED), reference)


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_dynamic_scaling_takes_the_base_for_max_seq_len_in_every_request(backend, tmp_path):
    folder = save_tiny(tmp_path, max_position_embeddings=32, rope_scaling=dict(DYNAMIC))
    reference = load_reference(folder)
    reference_log_probs(reference, [5] * 100)  # it keeps that base, until a sequence is shorter than 32
    with DynamicInferenceEngine.from_pretrained(folder, backend=backend, max_seq_len=100, num_threads=1) as engine:
        for prompt in random_prompts(40, 96):
            assert_matches(engine.generate([prompt], SCORED), reference)
    with pytest.raises(ValueError, match="limit is 128"):
        DynamicInferenceEngine.from_pretrained(folder, max_seq_len=129)


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ("yarn", "must be a dict"),
        ({}, "needs a rope_type"),
        ({"rope_type": "abacus"}, "got 'abacus'"),
        ({"rope_type": "yarn"}, "needs factor"),
        (YARN | {"factr": 2}, "no setting 'factr'"),
        (YARN | {"factor": "4"}, "factor in rope_scaling must be"),
        (YARN | {"factor": float("nan")}, "factor in rope_scaling must be"),
        (YARN | {ORIGINAL: 0}, f"{ORIGINAL} in rope_scaling must be"),
        (LLAMA3 | {"high_freq_factor": 1}, "must be above low_freq_factor"),
        ({"type": "longrope", "factor": 2, "short_factor": [1], "long_factor": [1]}, "a list of 8 numbers"),
    ],
)
def test_a_bad_override_is_named(tiny_ids_model, scaling, message):
    with pytest.raises(ValueError, match=message):
        Checkpoint(tiny_ids_model, EngineConfig(rope_scaling=scaling))


def test_a_model_without_rope_refuses_an_override():
    with pytest.raises(ValueError, match="'gpt2' has no RoPE settings"):
        override_scaling(AutoConfig.for_model("gpt2"), YARN)
