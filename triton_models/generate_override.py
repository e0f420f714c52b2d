"""Answers Triton requests through the method that a subclass of one of NeMo's classes overrides."""

import contextvars
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from engine import EngineUnavailableError, InferenceEngine, InferenceRequest, SamplingParams, Status
from triton_models import generation
from triton_models.errors import ErrorCode, TritonError
from triton_models.overlapping import side_by_side
from triton_models.wire_format import SequenceState

# While an override answers a request: all of its settings, most of which NeMo's signatures have no place for.
request_params: contextvars.ContextVar[SamplingParams | None] = contextvars.ContextVar("request_params", default=None)

# The outputs that an override can give in transformers' own form, and the key that holds each.
_KEY_OF_OUTPUT = {"logits": "logits", "generation_logits": "logits", "full_logprob": "logits", "scores": "scores"}


class TokenizedText(str):
    """A prompt that came as a chat or as token ids. Unless an override changes it, its own tokens are what runs."""

    tokens: list[int]


def as_text(engine: InferenceEngine, prompt: str | list[int]) -> str:
    if isinstance(prompt, str):
        return prompt
    text = TokenizedText(engine.tokenizer.decode(prompt))
    text.tokens = prompt
    return text


def as_prompt(text: Any) -> Any:
    return text.tokens if isinstance(text, TokenizedText) else text


def complete_through(run: Callable[[Sequence[SequenceState]], None], sequences: Sequence[SequenceState]) -> None:
    """An override takes one setting for all its prompts, so rows that differ get calls of their own, side by side."""

    def run_group(group: list[SequenceState]) -> None:
        previous = request_params.set(group[0].row.params)
        try:
            run(group)
        finally:
            request_params.reset(previous)

    groups: list[list[SequenceState]] = []
    for sequence in sequences:
        if alike := next((group for group in groups if group[0].row.params == sequence.row.params), None):
            alike.append(sequence)
        else:
            groups.append([sequence])
    with generation.as_triton_errors():
        side_by_side(run_group, groups)


def record_sentences(sequences: Sequence[SequenceState], output: Any, method: str) -> None:
    """`output` is a text for each answer, or a dictionary with those as `sentences` and perhaps the `results`."""
    details = output if isinstance(output, Mapping) else {"sentences": output}
    sentences = details.get("sentences")
    is_complete = isinstance(sentences, list | tuple) and len(sentences) == len(sequences)
    if not is_complete or not all(isinstance(text, str) for text in details["sentences"]):
        raise TritonError(f"{method} must return one sentence for each prompt", ErrorCode.INTERNAL)
    if (results := details.get("results")) is None:
        wanted = frozenset().union(*(sequence.row.outputs for sequence in sequences))
        if missing := sorted(name for name in wanted if _KEY_OF_OUTPUT.get(name) not in details):
            problem = f"{', '.join(missing)} cannot be returned: this model's {method} gave only text"
            raise TritonError(problem, ErrorCode.INTERNAL)
        results = [_bare_result(sequence, index, details) for index, sequence in enumerate(sequences)]
    else:
        _check_log_probs(sequences[0].row.params, results, method)
    texts = zip(results, details["sentences"], strict=True)
    generation.record_results(sequences, [dataclasses.replace(result, generated_text=text) for result, text in texts])


def raise_if_failed(results: Sequence[InferenceRequest]) -> None:
    if failed := [result for result in results if result.status is Status.FAILED]:
        errors = (result.exception for result in failed if result.exception is not None)
        raise next(errors, EngineUnavailableError("the engine aborted the request"))


def _check_log_probs(params: SamplingParams, results: Sequence[InferenceRequest], method: str) -> None:
    """Missing ones would reach the client as padding."""
    for result in results:
        ran = result.sampling_params
        has_enough = ran.return_log_probs and ran.top_n_logprobs >= params.top_n_logprobs
        if params.return_log_probs and not has_enough:
            problem = f"log-probs cannot be returned: this model's {method} did not ask for them"
            raise TritonError(problem, ErrorCode.INTERNAL)


def _bare_result(sequence: SequenceState, index: int, details: Mapping[str, Any]) -> InferenceRequest:
    result = InferenceRequest(index, None, [], sequence.row.params, Status.COMPLETED, finish_reason="stop")
    for key in details.keys() & _KEY_OF_OUTPUT.values():
        setattr(result, f"generated_{key}", np.array([step[index].tolist() for step in details[key]], np.float32))
    return result
