"""What a caller can ask of one request."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from engine.coerce import FLOAT32_MAX, INT32_MAX, Check, as_float, as_text, check_fields, field_checks, integer, number
from engine.errors import InvalidRequestError

MAX_TOP_N = 128
MAX_ADAPTER_NAME = 256
MAX_STRINGS = 1024
MAX_STRING_LENGTH = 1024
MAX_TOKEN_LIST = 16384
MAX_NGRAM = 64
MAX_TIMEOUT = 1e8
MAX_GRAMMAR_LENGTH = 2**18
MAX_LOGIT_BYTES = 2**28


class _FrozenBias(Mapping[int, float]):
    """Unlike a mapping proxy, this can be hashed, copied and pickled."""

    def __init__(self, bias: dict[int, float]) -> None:
        self._bias = bias
        self._hash = hash(frozenset(bias.items()))

    def __getitem__(self, token: int) -> float:
        return self._bias[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self._bias)

    def __len__(self) -> int:
        return len(self._bias)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return repr(self._bias)


def _items(name: str, values: Any, check: Check, limit: int) -> tuple[Any, ...]:
    values = values.tolist() if hasattr(values, "tolist") else values
    values = [values] if isinstance(values, str) else values
    if not isinstance(values, list | tuple | set | frozenset):
        raise InvalidRequestError(name, f"must be a list, got {type(values).__name__}")
    if len(values) > limit:
        raise InvalidRequestError(name, f"has {len(values)} entries; the limit is {limit}")
    return tuple(check(name, value) for value in values)


_text = partial(as_text, max_length=MAX_STRING_LENGTH)
_strings = partial(_items, check=_text, limit=MAX_STRINGS)
_token_ids = partial(_items, check=integer(0), limit=MAX_TOKEN_LIST)


def adapter_name(name: str, value: Any) -> str:
    if not (text := as_text(name, value, MAX_ADAPTER_NAME)):
        raise InvalidRequestError(name, "must not be empty")
    return text


def _bias(name: str, bias: Any) -> _FrozenBias:
    if isinstance(bias, _FrozenBias):
        return bias
    if not isinstance(bias, Mapping):
        raise InvalidRequestError(name, f"must map token ids to numbers, got {type(bias).__name__}")
    tokens = _token_ids(name, list(bias))
    values = [as_float(name, value, float("-inf"), 1e6) for value in bias.values()]
    return _FrozenBias(dict(zip(tokens, values, strict=True)))


def _schema(name: str, schema: Any) -> str:
    """As JSON text, which nobody can change afterwards."""
    try:
        if isinstance(schema, str):
            schema = json.loads(as_text(name, schema, 4 * MAX_GRAMMAR_LENGTH))
        elif hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except InvalidRequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(name, f"is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InvalidRequestError(name, f"must be a JSON object or a Pydantic model, got {type(schema).__name__}")
    return as_text(name, text, MAX_GRAMMAR_LENGTH)


@dataclass(frozen=True)
class SamplingParams:
    """Immutable, and checked when built. `docs/engine.md` explains each field."""

    temperature: Annotated[float, number(0, FLOAT32_MAX)] = 1.0
    top_k: Annotated[int, integer(0)] = 0
    top_p: Annotated[float, number(0, 1)] = 0.0
    return_log_probs: bool = False
    skip_prompt_log_probs: bool = False
    return_segments: bool = False
    num_tokens_to_generate: Annotated[int | None, integer(0, 2**63 - 1)] = None
    num_tokens_total: Annotated[int | None, integer(1, 2**63 - 1)] = None
    termination_id: Annotated[int | None, integer(-1)] = None
    top_n_logprobs: Annotated[int, integer(0, MAX_TOP_N)] = 0
    return_prompt_top_n_logprobs: bool = False
    add_BOS: bool = False
    stop_words: Annotated[Sequence[str] | None, _strings] = None
    detokenize_stop_sequence: bool = False
    return_prompt_tokens: bool = False
    streaming: bool = False
    streaming_interval: Annotated[int, integer(1)] = 1
    do_kv_handoff: bool = False
    seed: Annotated[int | None, integer(-(2**63), 2**64 - 1)] = None
    min_p: Annotated[float, number(0, 1)] = 0.0
    min_tokens: Annotated[int, integer(0)] = 0
    repetition_penalty: Annotated[float, number(1e-6, 1e6)] = 1.0
    presence_penalty: Annotated[float, number(-1e6, 1e6)] = 0.0
    frequency_penalty: Annotated[float, number(-1e6, 1e6)] = 0.0
    logit_bias: Annotated[Mapping[int, float] | None, _bias] = None
    bad_words: Annotated[Sequence[str] | None, _strings] = None
    no_repeat_ngram_size: Annotated[int, integer(0, MAX_NGRAM)] = 0
    stop_token_ids: Annotated[Sequence[int] | None, _token_ids] = None
    json_schema: Annotated[Any, _schema] = None
    prompt_cache_key: Annotated[str | None, _text] = None
    priority: Annotated[int, integer(-INT32_MAX)] = 0
    timeout: Annotated[float | None, number(0, MAX_TIMEOUT)] = None
    grammar: Annotated[str | None, partial(as_text, max_length=MAX_GRAMMAR_LENGTH)] = None
    return_logits: bool = False
    return_scores: bool = False
    return_prompt_logits: bool = False
    skip_special_tokens: bool = True
    visible_token_ids: Annotated[Sequence[int] | None, _token_ids] = None
    allowed_token_ids: Annotated[Sequence[int] | None, _token_ids] = None
    lora_name: Annotated[str | None, adapter_name] = None

    def __post_init__(self) -> None:
        check_fields(self, SamplingParams)
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.num_tokens_to_generate is not None and self.num_tokens_total is not None:
            raise InvalidRequestError("num_tokens_total", "cannot be set with num_tokens_to_generate")
        if self.num_tokens_to_generate is not None and self.min_tokens > self.num_tokens_to_generate:
            problem = f"must not exceed the {self.num_tokens_to_generate} tokens to generate"
            raise InvalidRequestError("min_tokens", f"{problem}, got {self.min_tokens}")
        if self.top_n_logprobs and not self.return_log_probs:
            raise InvalidRequestError("top_n_logprobs", "needs return_log_probs=True")
        if self.return_prompt_top_n_logprobs and (self.skip_prompt_log_probs or not self.top_n_logprobs):
            problem = "needs top_n_logprobs above 0 and skip_prompt_log_probs=False"
            raise InvalidRequestError("return_prompt_top_n_logprobs", problem)
        if self.do_kv_handoff:
            raise InvalidRequestError("do_kv_handoff", "is not supported: one engine prefills and decodes")
        if self.json_schema is not None and self.grammar is not None:
            raise InvalidRequestError("grammar", "cannot be set with json_schema")
        if self.allowed_token_ids is not None and (self.is_guided or not self.allowed_token_ids):
            problem = "cannot be set with json_schema or grammar" if self.is_guided else "must not be empty"
            raise InvalidRequestError("allowed_token_ids", problem)

    @property
    def is_guided(self) -> bool:
        return self.json_schema is not None or self.grammar is not None


def with_changes(params: SamplingParams, **changes: Any) -> SamplingParams:
    """Like `dataclasses.replace`, but it checks only what changes, and shares the rest."""
    changed, checks = copy.copy(params), field_checks(SamplingParams)
    for name, value in changes.items():
        vars(changed)[name] = value if value is getattr(SamplingParams, name) else checks[name](name, value)
    changed._check_combinations()
    return changed
