"""The format of Triton's vLLM backend, which is also what `/generate` and `/generate_stream` speak."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

import numpy as np
from pytriton.model_config import Tensor

from engine import InferenceEngine
from engine.chat.result import ChatResult
from engine.text.tokenizer import Tokenizer
from triton_models.deployable import Call, Tensors
from triton_models.errors import TritonError
from triton_models.vllm_parameters import read_parameters
from triton_models.wire_format import (
    Row,
    SequenceState,
    WireFormat,
    check_one_prompt_input,
    decode_json,
    decode_text,
    optional_inputs,
    sampling_params,
    text_tensor,
    token_list,
    token_tensor,
)

MAX_PARAMETER_BYTES = 2**20

_EXTRA_OUTPUTS = (
    Tensor(name="finish_reason", shape=(-1,), dtype=bytes),
    Tensor(name="cumulative_logprob", shape=(-1,), dtype=np.float32),
    Tensor(name="logprobs", shape=(-1,), dtype=bytes),
    Tensor(name="num_input_tokens", shape=(1,), dtype=np.uint32),
    Tensor(name="num_output_tokens", shape=(-1,), dtype=np.uint32),
    Tensor(name="weights_version", shape=(-1,), dtype=np.int64),
    Tensor(name="engine_stats", shape=(1,), dtype=bytes),
    Tensor(name="output_ids", shape=(-1, -1), dtype=np.int32),
    Tensor(name="message", shape=(-1,), dtype=bytes),
)
_OUTPUT_OF_SWITCH = {f"return_{output.name}": str(output.name) for output in _EXTRA_OUTPUTS}
_SWITCHES = ("stream", "exclude_input_in_output", "apply_chat_template", *_OUTPUT_OF_SWITCH)

_INPUTS = (
    *optional_inputs(bytes, "text_input", "sampling_parameters", shape=(1,)),
    *optional_inputs(np.int32, "input_ids"),
    *optional_inputs(np.bool_, *_SWITCHES, shape=(1,)),
)
_OUTPUTS = (Tensor(name="text_output", shape=(-1,), dtype=bytes), *_EXTRA_OUTPUTS)


def _decode(call: Call, timeout: float | None) -> list[Row]:
    check_one_prompt_input(call.inputs, "text_input")
    values: dict[str, Any] = {
        name: token_list(each) if name == "input_ids" else each.item() for name, each in call.inputs.items()
    }
    prompt_name = "input_ids" if "input_ids" in values else "text_input"
    streams = values.get("stream", False)
    echoes = not values.get("exclude_input_in_output", streams)
    if streams and echoes:
        raise TritonError("exclude_input_in_output must not be false when stream is true")
    outputs = frozenset(output for switch, output in _OUTPUT_OF_SWITCH.items() if values.get(switch))

    parameters = read_parameters({**call.parameters, **_parse(values.get("sampling_parameters", b"{}"))})
    fields = {**parameters.fields, "timeout": timeout}
    top_n = {"logprobs": parameters.logprobs} if "logprobs" in outputs and parameters.logprobs is not None else {}
    if top_n or "cumulative_logprob" in outputs:
        fields.update(return_log_probs=True, skip_prompt_log_probs=True, top_n_logprobs=top_n.get("logprobs", 0))
    names = {**parameters.names, "prompt": prompt_name, "top_n_logprobs": "logprobs"}
    params = sampling_params(fields, names)
    is_chat = values.get("apply_chat_template", False)
    if "message" in outputs and (streams or not is_chat):
        raise TritonError("return_message needs apply_chat_template, and cannot be used with stream")
    return [Row(values[prompt_name], params, names, is_chat, echoes, streams, outputs, top_n, parameters.n)]


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_PARAMETER_BYTES:
        raise TritonError(f"sampling_parameters has {len(data)} bytes; the limit is {MAX_PARAMETER_BYTES}")
    expectation = "sampling_parameters must be a JSON object"
    parameters = decode_json(decode_text("sampling_parameters", data), expectation)
    if not isinstance(parameters, dict):
        raise TritonError(f'{expectation}, such as {{"max_tokens": 64}}')
    return parameters


def _encode(sequences: Sequence[SequenceState], engine: InferenceEngine) -> Tensors:
    first, tokenizer = sequences[0], engine.tokenizer
    wanted = first.row.outputs
    reply = {"text_output": text_tensor([sequence.echo + _new_text(sequence, tokenizer) for sequence in sequences])}
    if "finish_reason" in wanted:
        reasons = [sequence.result.finish_reason if sequence.new.finished else None for sequence in sequences]
        reply["finish_reason"] = text_tensor(list(map(str, reasons)))
    if "cumulative_logprob" in wanted:
        reply["cumulative_logprob"] = np.array([sequence.log_prob_sum for sequence in sequences], dtype=np.float32)
    if "logprobs" in wanted:
        reply["logprobs"] = text_tensor([json.dumps(_log_probs(sequence, tokenizer)) for sequence in sequences])
    if "weights_version" in wanted and all(sequence.new.finished for sequence in sequences):
        reply["weights_version"] = np.array([sequence.result.weights_version for sequence in sequences], np.int64)
    if "num_input_tokens" in wanted:
        # Declared with shape [1], but the vLLM backend's clients are used to a scalar.
        reply["num_input_tokens"] = np.array(len(first.prompt), dtype=np.uint32)
    if "num_output_tokens" in wanted:
        reply["num_output_tokens"] = np.array([len(sequence.new.tokens) for sequence in sequences], dtype=np.uint32)
    if "output_ids" in wanted:
        reply["output_ids"] = token_tensor([sequence.new.tokens for sequence in sequences])
    if "message" in wanted:
        reply["message"] = text_tensor([json.dumps(_message(sequence)) for sequence in sequences])
    if "engine_stats" in wanted:
        reply["engine_stats"] = text_tensor([json.dumps(asdict(engine.stats()) | {"max_seq_len": engine.max_seq_len})])
    return reply


def _message(sequence: SequenceState) -> dict[str, Any]:
    assert sequence.chat is not None
    return ChatResult.of(sequence.result, sequence.chat.new_parser().read(sequence.new)).message


def _new_text(sequence: SequenceState, tokenizer: Tokenizer) -> str:
    new = sequence.new
    if sequence.row.params.detokenize_stop_sequence and new.tokens and not tokenizer.has_text(new.tokens[-1]):
        # vLLM's include_stop_str_in_output keeps a stop string, but never the end-of-sequence token.
        return new.text.removesuffix(tokenizer.token_text(new.tokens[-1]))
    return new.text


def _log_probs(sequence: SequenceState, tokenizer: Tokenizer) -> list[dict[int, dict[str, Any]]] | None:
    """For each new token, that token first and then the likeliest others."""
    if "logprobs" not in sequence.row.top_n:
        return None
    positions = []
    for token, log_prob, top in zip_longest(sequence.new.tokens, sequence.new.log_probs, sequence.new.top_n_ids):
        ranks = {candidate: rank for rank, candidate in enumerate(top or (), 1)}
        positions.append(
            {
                each: {"logprob": value, "rank": ranks.get(each), "decoded_token": tokenizer.token_text(each)}
                for each, value in {token: log_prob, **(top or {})}.items()
            }
        )
    return positions


FORMAT = WireFormat("_generate", _INPUTS, _OUTPUTS, _decode, _encode, decoupled=True, batched=False)
