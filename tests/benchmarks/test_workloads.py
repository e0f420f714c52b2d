import pytest
from transformers import AutoTokenizer

from benchmarks.harness.jobs import Jobs
from benchmarks.harness.limits import limit_tokens_per_second
from benchmarks.harness.schedule import schedule
from benchmarks.machine import MachineLimits
from benchmarks.models import LLAMA_1B, RANDOM_MODELS, model_folder
from benchmarks.models.shape import ModelShape
from benchmarks.workloads import NATURAL_WORKLOADS, WORKLOADS, Decoding

SMOL_135M = ModelShape(layers=30, hidden=576, intermediate=1536, heads=9, kv_heads=3, vocabulary=49152)
ZEN_3 = MachineLimits(33e9, 190e9, 380e9)
ZEN_5 = MachineLimits(42e9, 880e9, 1760e9)


def test_mixed_has_the_published_lengths() -> None:
    lengths = WORKLOADS["mixed"].lengths
    assert len(lengths) == 64
    assert lengths[:2] == ((232, 57), (210, 121))


def test_prompts_repeat_within_a_round_and_nowhere_else() -> None:
    token_ids = range(100, 5000)
    first = WORKLOADS["batch"].requests(token_ids, "0")
    assert first == WORKLOADS["batch"].requests(token_ids, "0")
    assert {(len(prompt), output) for prompt, output in first} == {(128, 64)}
    others = WORKLOADS["batch"].requests(token_ids, "1") + WORKLOADS["sampled"].requests(token_ids, "0")
    assert len({tuple(prompt[:4]) for prompt, _ in first + others}) == 96


def test_natural_rounds_have_new_messages_in_the_models_chat_template() -> None:
    folder = model_folder("135m")
    jobs, tokenizer = Jobs(folder, "cpu", shortened_by=1, prompts_per_round=3), AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": message}] for message in NATURAL_WORKLOADS["edit"].messages[3:6]]
    expected = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    assert jobs.of_round("edit", 1) == ([(ids, 256) for ids in expected], Decoding(stop_token=2), True)

    every_job = [*jobs.warm_ups("chat-sampled"), *(jobs.of_round("chat-sampled", index) for index in range(8))]
    assert len({tuple(prompt) for job in every_job for prompt, _ in job.requests}) == 25
    assert {job.decoding for job in every_job} == {Decoding(temperature=0.8, stop_token=tokenizer.eos_token_id)}


def test_sampled_runs_beside_batch_and_the_order_alternates() -> None:
    offered = {"a": ["batch", "long", "sampled"], "b": ["batch", "long"]}
    turns = schedule(offered, {"batch": 2, "long": 1, "sampled": 2})
    assert [f"{turn.engine} {turn.workload} {turn.round_index}" for turn in turns] == [
        *("a batch 0", "a sampled 0", "b batch 0", "a long 0", "b long 0"),
        *("b batch 1", "a sampled 1", "a batch 1"),
    ]


@pytest.mark.parametrize(("shape", "parameters"), [(SMOL_135M, 134_515_008), (LLAMA_1B, 1_235_814_400)])
def test_shapes_count_every_weight_but_the_norms(shape: ModelShape, parameters: int) -> None:
    assert shape.body_weights + shape.head_weights + (2 * shape.layers + 1) * shape.hidden == parameters


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (ZEN_3, {"single": 107, "batch": 270, "mixed": 235}),
        (ZEN_5, {"single": 149, "batch": 1240, "mixed": 1090}),
    ],
)
def test_limits_agree_with_independent_estimates(machine: MachineLimits, expected: dict[str, int]) -> None:
    limits = {name: limit_tokens_per_second(WORKLOADS[name], SMOL_135M, machine, bits=16) for name in expected}
    assert limits == pytest.approx(expected, rel=0.04)


def test_attention_counts_toward_the_limit_of_long_prompts() -> None:
    # Prefill: 1.74 TFLOP of products and 0.58 of attention. Decode: 63 steps that read 269 + 192 MB.
    seconds = 2.32e12 / 190e9 + 63 * 461e6 / 33e9
    limit = limit_tokens_per_second(WORKLOADS["long"], SMOL_135M, ZEN_3, bits=16)
    assert limit == pytest.approx(256 / seconds, rel=0.01)


def test_a_step_reads_the_8b_shapes_head_but_not_its_embedding_table() -> None:
    shape = RANDOM_MODELS["8b"]
    assert shape.weight_bytes(16) == 2 * (8_030_261_248 - 128256 * 4096 - 65 * 4096)
