"""Answers Triton requests through a subclass's `HuggingFaceLLMDeploy.generate`, with NeMo's arguments."""

import contextvars
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from engine import InferenceEngine, InferenceRequest, Status
from triton_models import generation
from triton_models.errors import ErrorCode, TritonError
from triton_models.huggingface_generate import TokenizedText
from triton_models.wire_format import Answer

# The outputs that an override can give in transformers' own form, and the key that holds each.
_KEY_OF_OUTPUT = {"logits": "logits", "generation_logits": "logits", "full_logprob": "logits", "scores": "scores"}


def complete_through(generate: Callable[..., Any], engine: InferenceEngine, answers: Sequence[Answer]) -> None:
    """`generate` takes one setting for all its prompts, so rows that differ get calls of their own, side by side."""
    groups: list[list[Answer]] = []
    for answer in answers:
        if alike := next((group for group in groups if group[0].row.params == answer.row.params), None):
            alike.append(answer)
        else:
            groups.append([answer])
    with generation.as_triton_errors(), ThreadPoolExecutor(len(groups)) as threads:
        others = [threads.submit(contextvars.copy_context().run, _run, generate, engine, each) for each in groups[1:]]
        _run(generate, engine, groups[0])
        for other in others:
            other.result()


def _run(generate: Callable[..., Any], engine: InferenceEngine, answers: Sequence[Answer]) -> None:
    params = answers[0].row.params
    wanted = frozenset().union(*(answer.row.outputs for answer in answers))
    output = generate(
        text_inputs=[_as_text(engine, answer.prompt) for answer in answers],
        do_sample=params.top_k != 1,
        top_k=params.top_k,
        top_p=params.top_p,
        temperature=params.temperature,
        max_new_tokens=engine.max_seq_len if params.num_tokens_to_generate is None else params.num_tokens_to_generate,
        output_logits=params.return_logits,
        output_scores=params.return_scores,
        return_dict_in_generate=bool(wanted),
        echo=False,
        sampling_params=params,
    )
    details = output if isinstance(output, Mapping) else {"sentences": output}
    sentences = details.get("sentences")
    if not isinstance(sentences, list | tuple) or len(sentences) != len(answers):
        raise TritonError("generate must return one sentence for each of text_inputs", ErrorCode.INTERNAL)
    if (results := details.get("results")) is None:
        if missing := sorted(name for name in wanted if _KEY_OF_OUTPUT.get(name) not in details):
            problem = f"{', '.join(missing)} cannot be returned: this model's generate gave only text"
            raise TritonError(problem, ErrorCode.INTERNAL)
        results = [_bare_result(answer, index, details) for index, answer in enumerate(answers)]
    texts = zip(results, sentences, strict=True)
    generation.record_results(answers, [dataclasses.replace(result, generated_text=text) for result, text in texts])


def _as_text(engine: InferenceEngine, prompt: str | list[int]) -> str:
    if isinstance(prompt, str):
        return prompt
    text = TokenizedText(engine.tokenizer.decode(prompt))
    text.tokens = prompt
    return text


def _bare_result(answer: Answer, index: int, details: Mapping[str, Any]) -> InferenceRequest:
    result = InferenceRequest(index, None, [], answer.row.params, Status.COMPLETED, finish_reason="stop")
    for key in details.keys() & _KEY_OF_OUTPUT.values():
        setattr(result, f"generated_{key}", np.array([step[index].tolist() for step in details[key]], np.float32))
    return result
