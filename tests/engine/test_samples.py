"""Several answers to one prompt, and several streams read as one."""

import asyncio
import contextlib
import dataclasses

from engine import InferenceRequest, SamplingParams, Status, StreamOutput
from engine.api.merge import merge_streams
from engine.api.samples import SharedPromptScores, params_per_sample
from engine.text.top_log_probs import best_by_text


def test_each_sample_has_the_next_seed_and_shares_the_checked_values():
    params = SamplingParams(seed=2**64 - 2, logit_bias={1: 2.0}, bad_words=["a"])
    samples = params_per_sample(params, 3)
    assert samples == [dataclasses.replace(params, seed=seed) for seed in (2**64 - 2, 2**64 - 1, 0)]
    assert all(sample.logit_bias is params.logit_bias for sample in samples)
    assert params_per_sample(SamplingParams(), 2) == [SamplingParams()] * 2


def test_a_sample_that_ends_first_waits_for_its_own_prompts_scores():
    params = SamplingParams(return_log_probs=True, skip_prompt_log_probs=False)
    shared = SharedPromptScores([params] * 2)

    def share(index, scores=None):
        result = InferenceRequest(index, None, [], params, Status.COMPLETED, prompt_log_probs=scores)
        outputs = shared.share({index: StreamOutput("", [], [], [], result)}).items()
        return {each: (output.result.request_id, output.result.prompt_log_probs) for each, output in outputs}

    assert [share(3), share(0, [-1.0]), share(1)] == [{}, {0: (0, [-1.0])}, {1: (1, [-1.0])}]
    assert share(2, [-2.0]) == {2: (2, [-2.0]), 3: (3, [-2.0])}


def test_outputs_that_are_ready_come_together_and_a_silent_stream_holds_up_none():
    cancelled = []

    async def words(*texts):
        for text in texts:
            yield StreamOutput(text, [], [], [], "a result" if text == texts[-1] else None)

    async def silent():
        try:
            yield await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    async def texts(streams, count):
        async with contextlib.aclosing(merge_streams(streams)) as merged:
            groups = [await anext(merged, None) for _ in range(count)]
        await asyncio.sleep(0)
        return [group and {index: output.text for index, output in group.items()} for group in groups], cancelled[:]

    assert asyncio.run(texts([words("a", "b")], 3)) == ([{0: "a"}, {0: "b"}, None], [])
    assert asyncio.run(texts([words("a"), words("x", "y")], 3)) == ([{0: "a", 1: "x"}, {1: "y"}, None], [])
    assert asyncio.run(texts([silent(), words("a"), words("x", "y")], 2)) == ([{1: "a", 2: "x"}, {2: "y"}], [True])


def test_of_two_tokens_with_one_text_the_likelier_is_kept():
    assert list(best_by_text([("b", -1.0), ("a", -2.0), ("b", -3.0)]).items()) == [("b", -1.0), ("a", -2.0)]
