"""NeMo Export-Deploy's unary wire format: one prompt per row, each with its own parameters."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytriton.model_config import Tensor

from engine import InferenceRequest, InvalidRequestError, SamplingParams
from triton_models.deployable import Tensors
from triton_models.errors import TritonError


@dataclass(frozen=True)
class _Parameter:
    """A `SamplingParams` field, and the names under which NeMo's various clients send it."""

    field: str
    input_names: tuple[str, ...]
    dtype: type
    default: float | None


_PARAMETERS = (
    _Parameter("num_tokens_to_generate", ("max_length", "max_output_len", "max_tokens"), np.int64, 256),
    _Parameter("top_k", ("top_k",), np.int64, 1),
    _Parameter("top_p", ("top_p",), np.float32, 0.0),
    _Parameter("temperature", ("temperature",), np.float32, 1.0),
    _Parameter("seed", ("random_seed", "seed"), np.int64, None),
)
# NemoQueryLLM sends these with every call, so they must be declared although only false is served.
_UNSUPPORTED_SWITCHES = ("output_context_logits", "output_generation_logits")
_SWITCHES = ("use_greedy", "apply_chat_template", *_UNSUPPORTED_SWITCHES)

INPUTS = (
    Tensor(name="prompts", shape=(-1,), dtype=bytes),
    *(
        Tensor(name=name, shape=(-1,), dtype=parameter.dtype, optional=True)
        for parameter in _PARAMETERS
        for name in parameter.input_names
    ),
    *(Tensor(name=name, shape=(-1,), dtype=np.bool_, optional=True) for name in _SWITCHES),
)
# Both hold the same text: some of NeMo's clients read one name, and some the other.
OUTPUTS = (
    Tensor(name="sentences", shape=(-1,), dtype=bytes),
    Tensor(name="outputs", shape=(-1,), dtype=bytes),
)

Chat = list[dict[str, Any]]


@dataclass(frozen=True)
class Row:
    prompt: str | Chat
    sampling_params: SamplingParams


def decode_rows(inputs: Tensors, timeout: float | None) -> list[Row]:
    """Reads a request's tensors. Raises `TritonError`, naming the input, if one is unusable."""
    for name, tensor in inputs.items():
        if tensor.shape[1:] != (1,):
            raise TritonError(f"{name} must have shape [batch, 1], got {list(tensor.shape)}")
    rows = []
    for index in range(len(inputs["prompts"])):
        values = {name: _as_python(tensor[index, 0]) for name, tensor in inputs.items()}
        for name in _UNSUPPORTED_SWITCHES:
            if values.get(name):
                raise TritonError(f"{name}[{index}] must be false: this server does not return logits")
        rows.append(Row(_decode_prompt(values, index), _decode_sampling_params(values, index, timeout)))
    return rows


def encode_results(results: Sequence[InferenceRequest]) -> Tensors:
    # An object array, because NumPy's fixed-width strings drop trailing NULs.
    texts = np.array([[result.generated_text.encode()] for result in results], dtype=object)
    return {output.name: texts for output in OUTPUTS}


def _as_python(value: Any) -> Any:
    if isinstance(value, np.float32):
        # The shortest decimal for these bits is what the client wrote: 1.1, not 1.100000023841858.
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value


def _decode_prompt(values: dict[str, Any], index: int) -> str | Chat:
    try:
        text = values["prompts"].decode()
    except UnicodeDecodeError as error:
        raise TritonError(f"prompts[{index}] is not valid UTF-8 at byte {error.start}") from None
    return _decode_chat(text, index) if values.get("apply_chat_template") else text


def _decode_chat(text: str, index: int) -> Chat:
    expected = f"prompts[{index}] must be a JSON list of messages when apply_chat_template is true"
    try:
        messages = json.loads(text)
        # JSON escapes can spell half a surrogate pair, which is not text that a tokenizer takes.
        json.dumps(messages, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise TritonError(f"{expected}: {error}") from None
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise TritonError(f'{expected}, such as [{{"role": "user", "content": "Hello"}}]')
    return messages


def _decode_sampling_params(values: dict[str, Any], index: int, timeout: float | None) -> SamplingParams:
    fields: dict[str, Any] = {"timeout": timeout}
    sent_as = {}
    for parameter in _PARAMETERS:
        names = [name for name in parameter.input_names if name in values]
        if len({values[name] for name in names}) > 1:
            disagreeing = " and ".join(f"{name}[{index}]" for name in names)
            raise TritonError(f"{disagreeing} are the same setting but differ; send only one")
        if names:
            fields[parameter.field] = values[names[0]]
            sent_as[parameter.field] = f"{names[0]}[{index}]"
        else:
            fields[parameter.field] = parameter.default
    if values.get("use_greedy"):
        fields["top_k"] = 1
    try:
        return SamplingParams(**fields)
    except InvalidRequestError as error:
        raise TritonError(f"{sent_as.get(error.field, error.field)} {error.problem}") from None
