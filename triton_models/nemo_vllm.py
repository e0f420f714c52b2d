"""The format of NeMo's `NemoQueryvLLM`, which has its own defaults and takes log-probs as JSON text."""

import json
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from pytriton.model_config import Tensor

from engine import InferenceEngine, InferenceRequest, InvalidRequestError
from engine.coerce import as_int
from engine.params import MAX_TOP_N
from engine.text.tokenizer import Tokenizer
from triton_models.batched import PROMPTS, Setting, padded, read_settings, setting_inputs, split_rows, text_column
from triton_models.deployable import Call, Tensors
from triton_models.errors import TritonError
from triton_models.wire_format import Answer, Row, WireFormat, optional_inputs, sampling_params, text_tensor

_SETTINGS = (
    Setting("num_tokens_to_generate", ("max_tokens",), np.int64, 16),
    Setting("min_tokens", ("min_tokens",), np.int64, 0),
    Setting("top_k", ("top_k",), np.int64, 1),
    Setting("top_p", ("top_p",), np.float32, 0.1),
    Setting("temperature", ("temperature",), np.float32, 1.0),
    Setting("seed", ("seed",), np.int64, None),
)
_OUTPUT_OF_COUNT = {"n_log_probs": "log_probs", "n_prompt_log_probs": "prompt_log_probs"}

_INPUTS = (PROMPTS, *setting_inputs(_SETTINGS), *optional_inputs(np.int64, *_OUTPUT_OF_COUNT))
_OUTPUTS = tuple(Tensor(name=name, shape=(-1,), dtype=bytes) for name in ("sentences", *_OUTPUT_OF_COUNT.values()))


def _decode(call: Call, timeout: float | None) -> list[Row]:
    return [_decode_row(values, index, timeout) for index, values in enumerate(split_rows(call))]


def _decode_row(values: dict[str, Any], index: int, timeout: float | None) -> Row:
    fields, names = read_settings(_SETTINGS, values, index)
    if fields["top_k"] == -1:  # vLLM's way to turn it off
        fields["top_k"] = 0
    top_n = {}
    for name, output in _OUTPUT_OF_COUNT.items():
        if values.get(name):
            names["top_n_logprobs"] = f"{name}[{index}]"
            try:
                top_n[output] = as_int(names["top_n_logprobs"], values[name], 0, MAX_TOP_N)
            except InvalidRequestError as error:
                raise TritonError(str(error)) from None
    if top_n:
        fields["return_log_probs"] = True
        fields["skip_prompt_log_probs"] = "prompt_log_probs" not in top_n
        fields["top_n_logprobs"] = max(top_n.values())
    params = sampling_params({**fields, "timeout": timeout}, names)
    return Row(values["prompts"], params, names, outputs=frozenset(top_n), top_n=top_n)


def _encode(answers: Sequence[Answer], engine: InferenceEngine) -> Tensors:
    reply = {"sentences": text_column(answers)}
    for name in frozenset().union(*(answer.row.outputs for answer in answers)):
        rows = [
            _cells(answer.result, name, answer.row.top_n[name], engine.tokenizer)
            if name in answer.row.outputs
            else None
            for answer in answers
        ]
        reply[name] = padded(rows, b"0")
    return reply


def _cells(result: InferenceRequest, output: str, top_n: int, tokenizer: Tokenizer) -> np.ndarray:
    """For each position, the likeliest tokens, and then the actual one if it is not among them."""
    if output == "log_probs":
        tokens, log_probs, tops = result.generated_tokens, result.generated_log_probs, result.generated_top_n_ids
    else:
        tokens, log_probs, tops = result.prompt_tokens[1:], result.prompt_log_probs, result.prompt_top_n_ids
    cells = []
    for token, log_prob, top in zip(tokens, log_probs or (), tops or (), strict=True):
        by_text: dict[str, float] = {}
        for candidate, value in [*islice(top.items(), top_n), (token, log_prob)]:
            by_text.setdefault(tokenizer.token_text(candidate), value)
        cells.append(json.dumps(by_text))
    return text_tensor(cells)


FORMAT = WireFormat("_vllm", _INPUTS, _OUTPUTS, _decode, _encode)
