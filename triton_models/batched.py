"""Tensors with one row per prompt, as all of NeMo's formats have."""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytriton.model_config import Tensor

from triton_models.deployable import Call
from triton_models.errors import TritonError
from triton_models.wire_format import Answer, optional_inputs, text_tensor

PROMPTS = Tensor(name="prompts", shape=(-1,), dtype=bytes)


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
    """Each row's inputs as Python values."""
    if call.parameters:  # on /generate, that is what a misspelt input becomes
        raise TritonError(
            f"this model takes no request parameters, and has no input {reprlib.repr(min(call.parameters))}"
        )
    columns = {name: tensor for name, tensor in call.inputs.items() if name not in skip}
    for name, tensor in columns.items():
        if tensor.shape[1:] != (1,):
            raise TritonError(f"{name} must have shape [batch, 1], got {list(tensor.shape)}")
    if not len(columns["prompts"]):
        raise TritonError("prompts must have at least one row")
    return [
        {name: _as_python(tensor[index, 0]) for name, tensor in columns.items()}
        for index in range(len(columns["prompts"]))
    ]


def read_settings(
    settings: Sequence[Setting], values: Mapping[str, Any], index: int
) -> tuple[dict[str, Any], dict[str, str]]:
    """One row's `SamplingParams` fields, and the client's name for each."""
    fields, names = {}, {"prompt": f"prompts[{index}]"}
    for setting in settings:
        sent = [name for name in setting.input_names if name in values]
        if len({values[name] for name in sent}) > 1:
            disagreeing = " and ".join(f"{name}[{index}]" for name in sent)
            raise TritonError(f"{disagreeing} are the same setting but differ; send only one")
        fields[setting.field] = values[sent[0]] if sent else setting.default
        names[setting.field] = f"{(sent or setting.input_names)[0]}[{index}]"
    return fields, names


def text_column(answers: Sequence[Answer]) -> np.ndarray:
    """[batch, 1]: all of each row's text so far."""
    return text_tensor([answer.echo + answer.text for answer in answers])[:, None]


def padded(rows: Sequence[np.ndarray | None], padding: float | bytes) -> np.ndarray:
    """Stacks rows of unequal length, padded on the right. None is a row that did not ask for the output."""
    present = [row for row in rows if row is not None]
    # At least one position, as PyTriton cannot carry an empty tensor.
    length = max(1, *map(len, present))
    stacked = np.full((len(rows), length, *present[0].shape[1:]), padding, dtype=present[0].dtype)
    for index, row in enumerate(rows):
        if row is not None:
            stacked[index, : len(row)] = row
    return stacked


def _as_python(value: Any) -> Any:
    if isinstance(value, np.float32):
        # The shortest decimal for these bits is what the client wrote: 1.1, not 1.100000023841858.
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value
