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
from engine.text.top_log_probs import best_by_text
from triton_models.batched import (
    ADAPTER_INPUTS,
    ADDED_OUTPUTS,
    ADDED_SWITCHES,
    ENCODE_ADDED,
    PROMPT_INPUTS,
    Setting,
    read_settings,
    setting_inputs,
    split_rows,
    text_column,
    wanted_additions,
)
from triton_models.deployable import Call, Tensors
from triton_models.errors import TritonError
from triton_models.wire_format import (
    Row,
    SequenceState,
    WireFormat,
    optional_inputs,
    padded,
    sampling_params,
    text_tensor,
)

_SETTINGS = (
    Setting("num_tokens_to_generate", ("max_tokens",), np.int64, 16),
    Setting("min_tokens", ("min_tokens",), np.int64, 0),
    Setting("top_k", ("top_k",), np.int64, 1),
    Setting("top_p", ("top_p",), np.float32, 0.1),
    Setting("temperature", ("temperature",), np.float32, 1.0),
    Setting("seed", ("seed",), np.int64, None),
)
_OUTPUT_OF_COUNT = {"n_log_probs": "log_probs", "n_prompt_log_probs": "prompt_log_probs"}

_INPUTS = (
    *PROMPT_INPUTS,
    *ADDED_SWITCHES,
    *ADAPTER_INPUTS,
    *setting_inputs(_SETTINGS),
    *optional_inputs(np.int64, *_OUTPUT_OF_COUNT),
)
_TEXT_OUTPUTS = ("sentences", "log_probs", "prompt_log_probs", "log_probs_by_id", "prompt_log_probs_by_id")
_OUTPUTS = (*(Tensor(name=name, shape=(-1,), dtype=bytes) for name in _TEXT_OUTPUTS), *ADDED_OUTPUTS)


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
    outputs = frozenset([*top_n, *wanted_additions(values)])
    return Row(values["prompts"], params, names, outputs=outputs, top_n=top_n)


def _encode(sequences: Sequence[SequenceState], engine: InferenceEngine) -> Tensors:
    reply = {"sentences": text_column(sequences)}
    for name in frozenset().union(*(sequence.row.outputs for sequence in sequences)):
        if name in ENCODE_ADDED:
            reply[name] = ENCODE_ADDED[name](sequences)
            continue
        rows = [tops(each.result, name, each.row.top_n[name]) if name in each.row.top_n else None for each in sequences]
        reply[name] = cells([None if row is None else by_text(engine, row) for row in rows])
        reply[f"{name}_by_id"] = cells(rows)
    return reply


def tops(result: InferenceRequest, output: str, top_n: int) -> list[dict[int, float]]:
    """For each position, the likeliest tokens, and then the actual one if it is not among them."""
    if output == "log_probs":
        tokens, log_probs, best = result.generated_tokens, result.generated_log_probs, result.generated_top_n_ids
    else:
        tokens, log_probs, best = result.prompt_tokens[1:], result.prompt_log_probs, result.prompt_top_n_ids
    positions = zip(tokens, log_probs or (), best or (), strict=True)
    return [dict([*islice(top.items(), top_n), (token, log_prob)]) for token, log_prob, top in positions]


def by_text(engine: InferenceEngine, positions: Sequence[dict[int, float]]) -> list[dict[str, float]]:
    text_of = engine.tokenizer.token_text
    return [best_by_text((text_of(token), value) for token, value in top.items()) for top in positions]


def cells(rows: Sequence[Sequence[object] | None]) -> np.ndarray:
    return padded([None if row is None else text_tensor(list(map(json.dumps, row))) for row in rows], b"0")


FORMAT = WireFormat("_vllm", _INPUTS, _OUTPUTS, _decode, _encode)
