"""NeMo Export-Deploy's format, unary and streamed: one prompt per row, each with its own parameters."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from pytriton.model_config import Tensor

from engine import InferenceEngine
from engine.params import MAX_STRINGS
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
    decode_text,
    optional_inputs,
    padded,
    sampling_params,
    text_tensor,
)

_SETTINGS = (
    Setting("num_tokens_to_generate", ("max_length", "max_output_len", "max_tokens"), np.int64, 256),
    Setting("min_tokens", ("min_length", "min_output_len", "min_tokens"), np.int64, 0),
    Setting("top_k", ("top_k",), np.int64, 1),
    Setting("top_p", ("top_p",), np.float32, 0.0),
    Setting("temperature", ("temperature",), np.float32, 1.0),
    Setting("seed", ("random_seed", "seed"), np.int64, None),
    Setting("repetition_penalty", ("repetition_penalty",), np.float32, 1.0),
    Setting("no_repeat_ngram_size", ("no_repeat_ngram_size",), np.float32, 0),
    Setting("add_BOS", ("add_BOS",), np.bool_, False),
    Setting("top_n_logprobs", ("n_top_logprobs",), np.int64, 0),
)
# Each switch's output, and the `SamplingParams` field that it needs.
_LOGIT_SWITCHES = {
    "output_logits": ("logits", "return_logits"),
    "output_generation_logits": ("generation_logits", "return_logits"),
    "all_probs": ("full_logprob", "return_logits"),
    "output_scores": ("scores", "return_scores"),
    "output_context_logits": ("context_logits", "return_prompt_logits"),
}
_WORD_LISTS = {"end_strings": "stop_words", "stop_words_list": "stop_words", "bad_words_list": "bad_words"}

_INPUTS = (
    *PROMPT_INPUTS,
    *ADDED_SWITCHES,
    *ADAPTER_INPUTS,
    *setting_inputs(_SETTINGS),
    *optional_inputs(np.bool_, "use_greedy", "apply_chat_template", "compute_logprob", "echo", *_LOGIT_SWITCHES),
    *optional_inputs(bytes, *_WORD_LISTS, "task_id"),
    *optional_inputs(np.int64, "max_batch_size"),  # NeMo's Megatron server declares it, and never reads it either
)
_OUTPUTS = (
    # Clients check that the first output is BYTES. Some read the text under one name, some under the other.
    *(Tensor(name=name, shape=(-1,), dtype=bytes) for name in ("sentences", "outputs", "top_logprobs")),
    Tensor(name="log_probs", shape=(-1,), dtype=np.float32),
    *(Tensor(name=name, shape=(-1, -1), dtype=np.float32) for name, _ in _LOGIT_SWITCHES.values()),
    Tensor(name="top_logprobs_by_id", shape=(-1,), dtype=bytes),
    *ADDED_OUTPUTS,
)


def _decode(call: Call, timeout: float | None, streams: bool = False) -> list[Row]:
    if "task_id" in call.inputs and any(call.inputs["task_id"].flat):
        raise TritonError("task_id is not supported: this server has no prompt tables")
    rows = split_rows(call, skip=(*_WORD_LISTS, "task_id"))
    for name in _WORD_LISTS.keys() & call.inputs.keys():
        for values, words in zip(rows, _word_lists(name, call.inputs[name]), strict=True):
            values[name] = words
    return [decode_row(values, index, timeout, streams) for index, values in enumerate(rows)]


def _word_lists(name: str, tensor: np.ndarray) -> list[list[str]]:
    """[B, K] has K words for each prompt. A single column is one list for all, as `NemoQueryLLM` sends it."""
    is_shared = tensor.shape[1] == 1
    lists = tensor.T if is_shared else tensor
    if lists.shape[1] > MAX_STRINGS:
        raise TritonError(f"{name} has {lists.shape[1]} entries; the limit is {MAX_STRINGS}")
    decoded = [[decode_text(name, word) for word in dict.fromkeys(words) if word] for words in lists]
    return decoded * len(tensor) if is_shared else decoded


def decode_row(values: dict[str, Any], index: int, timeout: float | None, streams: bool = False) -> Row:
    """`values` holds one row of each input that was sent."""
    if values.get("min_output_len") == values.get("max_output_len"):
        # NemoQueryLLM puts max_output_len's value in this input, whatever its caller asked for.
        values.pop("min_output_len", None)
    fields, names = read_settings(_SETTINGS, values, index)
    if values.get("use_greedy"):
        fields["top_k"] = 1
    for name, field in _WORD_LISTS.items():
        if values.get(name):
            fields[field] = [*fields.get(field, ()), *values[name]]
            names[field] = name

    outputs = wanted_additions(values)
    for switch, (output, field) in _LOGIT_SWITCHES.items():
        if values.get(switch):
            outputs.add(output)
            fields[field], names[field] = True, f"{switch}[{index}]"
    echoes = bool(values.get("echo"))
    if fields["top_n_logprobs"]:
        outputs |= _TEXT_OUTPUTS.keys()
    # NemoQueryLLMPyTorch reads top_logprobs only if log_probs is there too.
    if fields["top_n_logprobs"] or values.get("compute_logprob"):
        outputs.add("log_probs")
        fields.update(return_log_probs=True, skip_prompt_log_probs=not echoes)

    params = sampling_params({**fields, "timeout": timeout}, names)
    is_chat = bool(values.get("apply_chat_template"))
    return Row(values["prompts"], params, names, is_chat, echoes, streams, frozenset(outputs))


def log_probs(sequence: SequenceState) -> list[float]:
    return [*(sequence.result.prompt_log_probs or ()), *(sequence.result.generated_log_probs or ())]


def top_log_probs(sequence: SequenceState) -> str:
    return json.dumps(
        [*(sequence.result.prompt_top_n_logprobs or ()), *(sequence.result.generated_top_n_logprobs or ())]
    )


def _top_log_probs_by_id(sequence: SequenceState) -> str:
    return json.dumps([*(sequence.result.prompt_top_n_ids or ()), *(sequence.result.generated_top_n_ids or ())])


_TEXT_OUTPUTS = {"top_logprobs": top_log_probs, "top_logprobs_by_id": _top_log_probs_by_id}
_NUMERIC_OUTPUTS: dict[str, Callable[[SequenceState], Any]] = {
    "log_probs": lambda sequence: np.array(log_probs(sequence), dtype=np.float32),
    "logits": lambda sequence: sequence.result.generated_logits,
    "generation_logits": lambda sequence: sequence.result.generated_logits,
    "full_logprob": lambda sequence: torch.tensor(sequence.result.generated_logits).log_softmax(-1).numpy(),
    "scores": lambda sequence: sequence.result.generated_scores,
    "context_logits": lambda sequence: sequence.result.prompt_logits,
}


def _encode(sequences: Sequence[SequenceState], _engine: InferenceEngine) -> Tensors:
    reply = dict.fromkeys(("sentences", "outputs"), text_column(sequences))
    if not all(sequence.new.finished for sequence in sequences):
        return reply
    # Clients go by which outputs are present, so those that no row asked for are left out.
    for name in frozenset().union(*(sequence.row.outputs for sequence in sequences)):
        if name in _TEXT_OUTPUTS:
            reply[name] = text_tensor(list(map(_TEXT_OUTPUTS[name], sequences)))[:, None]
        elif name in ENCODE_ADDED:
            reply[name] = ENCODE_ADDED[name](sequences)
        else:
            read = _NUMERIC_OUTPUTS[name]
            reply[name] = padded(
                [read(sequence) if name in sequence.row.outputs else None for sequence in sequences], 0
            )
    return reply


UNARY = WireFormat("_nemo", _INPUTS, _OUTPUTS, _decode, _encode)
STREAM = replace(UNARY, suffix="_stream", decode=partial(_decode, streams=True), decoupled=True)
