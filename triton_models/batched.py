"""Tensors with one row per prompt, as all of NeMo's formats have."""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytriton.model_config import Tensor

from triton_models.deployable import Call
from triton_models.errors import TritonError
from triton_models.wire_format import (
    SequenceState,
    check_one_prompt_input,
    decode_text,
    optional_inputs,
    text_tensor,
    token_list,
    token_tensor,
)

PROMPT_INPUTS = (*optional_inputs(bytes, "prompts"), *optional_inputs(np.int32, "input_ids"))
ADAPTER_INPUTS = optional_inputs(bytes, "lora_uids")
# The outputs that all of NeMo's formats add, each with a switch.
ADDED_OUTPUTS = (
    Tensor(name="output_ids", shape=(-1,), dtype=np.int32),
    Tensor(name="weights_version", shape=(-1,), dtype=np.int64),
)
ADDED_SWITCHES = optional_inputs(np.bool_, *(f"return_{output.name}" for output in ADDED_OUTPUTS))
_NO_ADAPTER = (b"-1", b"")


@dataclass(frozen=True)
class Setting:
    """A `SamplingParams` field, and the inputs in which NeMo's various clients send it."""

    field: str
    input_names: tuple[str, ...]
    dtype: type
    default: float | None


def setting_inputs(settings: Sequence[Setting]) -> tuple[Tensor, ...]:
    return tuple(tensor for setting in settings for tensor in optional_inputs(setting.dtype, *setting.input_names))


def split_rows(call: Call, skip: Collection[str] = ()) -> list[dict[str, Any]]:
    """Each row's inputs as Python values. Its token ids take the place of its prompt."""
    if call.parameters:  # on /generate, that is what a misspelt input becomes
        raise TritonError(
            f"this model takes no request parameters, and has no input {reprlib.repr(min(call.parameters))}"
        )
    check_one_prompt_input(call.inputs, "prompts")
    columns = {name: tensor for name, tensor in call.inputs.items() if name not in (*skip, "input_ids", "lora_uids")}
    for name, tensor in columns.items():
        if tensor.shape[1:] != (1,):
            raise TritonError(f"{name} must have shape [batch, 1], got {list(tensor.shape)}")
    rows: list[dict[str, Any]] = (
        [{} for _ in columns["prompts"]]
        if "prompts" in columns
        else [{"prompts": token_list(ids)} for ids in call.inputs["input_ids"]]
    )
    if not rows:
        raise TritonError("prompts must have at least one row")
    if "lora_uids" in call.inputs:
        for row, uid in zip(rows, _adapter_of_each(call.inputs["lora_uids"]), strict=True):
            row["lora_uids"] = None if uid in _NO_ADAPTER else decode_text("lora_uids", uid)
    return [
        row | {name: _as_python(tensor[index, 0]) for name, tensor in columns.items()} for index, row in enumerate(rows)
    ]


def read_settings(
    settings: Sequence[Setting], values: Mapping[str, Any], index: int
) -> tuple[dict[str, Any], dict[str, str]]:
    """One row's `SamplingParams` fields, and the client's name for each."""
    fields, names = {}, {"prompt": f"{'input_ids' if isinstance(values['prompts'], list) else 'prompts'}[{index}]"}
    for setting in settings:
        sent = [name for name in setting.input_names if name in values]
        if len({values[name] for name in sent}) > 1:
            disagreeing = " and ".join(f"{name}[{index}]" for name in sent)
            raise TritonError(f"{disagreeing} are the same setting but differ; send only one")
        fields[setting.field] = values[sent[0]] if sent else setting.default
        names[setting.field] = f"{(sent or setting.input_names)[0]}[{index}]"
    fields["lora_name"], names["lora_name"] = values.get("lora_uids"), f"lora_uids[{index}]"
    return fields, names


def text_column(sequences: Sequence[SequenceState]) -> np.ndarray:
    """[batch, 1]: all of each row's text so far."""
    return text_tensor([sequence.echo + sequence.text for sequence in sequences])[:, None]


def wanted_additions(values: Mapping[str, Any]) -> set[str]:
    return {str(output.name) for output in ADDED_OUTPUTS if values.get(f"return_{output.name}")}


def _output_ids(sequences: Sequence[SequenceState]) -> np.ndarray:
    return token_tensor(
        [each.result.generated_tokens if "output_ids" in each.row.outputs else () for each in sequences]
    )


def _weights_versions(sequences: Sequence[SequenceState]) -> np.ndarray:
    return np.array([[each.result.weights_version] for each in sequences], np.int64)


ENCODE_ADDED = {"output_ids": _output_ids, "weights_version": _weights_versions}


def _adapter_of_each(uids: np.ndarray) -> Sequence[bytes]:
    """One column has each prompt's own. NeMo's clients put the whole list, with one for each prompt, in every row."""
    rows = uids.tolist()
    if all(len(set(row)) == 1 for row in rows):
        return [row[0] for row in rows]
    if len(rows[0]) != len(rows) or any(row != rows[0] for row in rows):
        raise TritonError(f"lora_uids must name one adapter for each of the {len(rows)} prompts, or one for all")
    return rows[0]


def _as_python(value: Any) -> Any:
    if isinstance(value, np.float32):
        # The shortest decimal for these bits is what the client wrote: 1.1, not 1.100000023841858.
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value
