"""`HuggingFaceLLMDeploy.generate`: the options and results of transformers' `generate`, on our engine."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from engine import InferenceEngine, InferenceRequest, InvalidRequestError, SamplingParams
from engine.coerce import as_int
from triton_models.generate_override import as_prompt, raise_if_failed
from triton_models.vllm_parameters import MAX_SEQUENCES
from triton_models.wire_format import padded

_FIELDS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")},
    "max_new_tokens": "num_tokens_to_generate",
    "max_length": "num_tokens_total",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop_words",
    "output_logits": "return_logits",
    "output_scores": "return_scores",
}
_OTHER_OPTIONS = (
    *("do_sample", "num_return_sequences", "eos_token_id", "echo", "return_full_text", "return_dict_in_generate"),
    "sampling_params",  # ours: the settings that the other options leave unsaid
    *("pad_token_id", "use_cache"),  # these change no answer
)
_TRANSFORMERS_TOP_K = 50
_TRANSFORMERS_NEW_TOKENS = 20


def generate(engine: InferenceEngine, texts: Sequence[str], options: Mapping[str, Any]) -> list[str] | dict[str, Any]:
    options = {name: value for name, value in options.items() if value is not None}
    if options.get("num_beams") == 1:
        del options["num_beams"]
    if unsupported := [name for name in options if name not in _FIELDS and name not in _OTHER_OPTIONS]:
        raise ValueError(f"generate does not support {', '.join(unsupported)}")
    copies = as_int("num_return_sequences", options.get("num_return_sequences", 1), 1, MAX_SEQUENCES)
    prompts = [text for text in texts for _ in range(copies)]
    results = engine.generate(
        list(map(as_prompt, prompts)),
        _sampling_params(options),
        wait_for_room="sampling_params" not in options,  # a server's call is refused when the queue is full
        abort_on_failure=True,
    )
    raise_if_failed(results)

    echoes = options.get("echo") or options.get("return_full_text")
    sentences = [
        (text if echoes else "") + result.generated_text for text, result in zip(prompts, results, strict=True)
    ]
    if not options.get("return_dict_in_generate"):
        return sentences
    return {"sentences": sentences, **details_of(results), "results": results}


def _sampling_params(options: Mapping[str, Any]) -> SamplingParams:
    fields = {field: options[name] for name, field in _FIELDS.items() if name in options}
    fields["top_k"] = fields.get("top_k", _TRANSFORMERS_TOP_K) if options.get("do_sample") else 1
    if "max_new_tokens" in options or "max_length" not in options:
        fields.pop("num_tokens_total", None)
        fields.setdefault("num_tokens_to_generate", _TRANSFORMERS_NEW_TOKENS)
    if (eos := options.get("eos_token_id")) is not None:
        fields.update(termination_id=-1, stop_token_ids=[eos] if isinstance(eos, int) else eos)
    try:
        base = options.get("sampling_params")
        return SamplingParams(**fields) if base is None else dataclasses.replace(base, **fields)
    except InvalidRequestError as error:
        names = {field: name for name, field in _FIELDS.items()} | {"stop_token_ids": "eos_token_id"}
        raise InvalidRequestError(names.get(error.field, error.field), error.problem) from None


def details_of(results: Sequence[InferenceRequest]) -> dict[str, Any]:
    details: dict[str, Any] = {
        "input_lengths": [len(result.prompt_tokens) for result in results],
        "sequences": [torch.tensor(result.prompt_tokens + result.generated_tokens) for result in results],
    }
    for name in ("logits", "scores"):
        rows = [getattr(result, f"generated_{name}") for result in results]
        if rows and rows[0] is not None:
            details[name] = torch.from_numpy(padded(rows, 0)).unbind(1)  # one [batch, vocabulary] per step
    return details
