"""Several answers to one prompt."""

from dataclasses import replace
from typing import Any

from engine.params import SamplingParams, with_changes
from engine.result import StreamOutput

_SCORES = ("prompt_log_probs", "prompt_top_n_logprobs", "prompt_top_n_ids")


def params_per_sample(params: SamplingParams, count: int) -> list[SamplingParams]:
    """Sample `i` gets the seed plus `i`, as under one seed all would be the same. The rest is shared."""
    if params.seed is None:
        return [params] * count
    return [params, *(with_changes(params, seed=(params.seed + offset) % 2**64) for offset in range(1, count))]


class SharedPromptScores:
    """Lets only the first sample of each prompt score it. Sample `i` of prompt `p` has the index `p * count + i`."""

    def __init__(self, samples: list[SamplingParams]) -> None:
        first, *others = samples
        self._is_needed = bool(others) and first.return_log_probs and not first.skip_prompt_log_probs
        if self._is_needed:
            others = [with_changes(each, skip_prompt_log_probs=True) for each in others]
        self.samples = [first, *others]
        self._scores: dict[int, dict[str, Any]] = {}  # by prompt
        self._waiting: dict[int, dict[int, StreamOutput]] = {}

    def share(self, outputs: dict[int, StreamOutput]) -> dict[int, StreamOutput]:
        """Holds back a sample's last output until the first sample's result has come, and adds the scores to it."""
        if not self._is_needed:
            return outputs
        ready = {index: output for index, output in outputs.items() if not output.finished}
        for index, output in outputs.items():
            if output.result is None:
                continue
            prompt, sample = divmod(index, len(self.samples))
            self._waiting.setdefault(prompt, {})[index] = output
            if sample == 0:
                self._scores[prompt] = {name: getattr(output.result, name) for name in _SCORES}
            if prompt in self._scores:
                for each, held in self._waiting.pop(prompt).items():
                    ready[each] = replace(held, result=held.result and replace(held.result, **self._scores[prompt]))
        return ready
