"""A request for an embedding or a score, and how it is checked against the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from engine.errors import EngineError, InvalidRequestError
from engine.execution.prepare import Preparer
from engine.params import SamplingParams
from engine.pooling.params import Pair, PoolingParams, PoolingResult, as_any_text
from engine.pooling.tokens import TextEncoder, Tokens, too_long
from engine.request import Request
from engine.result import FinishReason, RequestId

MAX_CHARACTERS = 2**20  # of one text, all of which is tokenized before it is cut


class PoolingRequest(Request):
    """Of `params`, only the priority and the timeout count."""

    generates = False

    def __init__(
        self, request_id: RequestId, prompt: Any, params: SamplingParams, arrival: float, options: PoolingParams
    ) -> None:
        super().__init__(request_id, prompt, params, arrival)
        self.options = options
        self.tokens = Tokens([], [])
        self.first_pooled = 0
        self.output: np.ndarray | None = None

    @property
    def needs_model(self) -> bool:
        return True

    def snapshot(
        self, finish_reason: FinishReason | None = None, exception: EngineError | None = None
    ) -> PoolingResult:
        output = self.output if finish_reason == "stop" else None
        return PoolingResult(**vars(super().snapshot(finish_reason, exception)), output=output)


@dataclass(frozen=True, kw_only=True)
class PoolingPreparer(Preparer):
    task: str
    texts: TextEncoder
    output_size: int
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True

    def check(self, options: PoolingParams) -> None:
        """Refuses what cannot apply to this model, whatever the input."""
        other_task = "dimensions" if self.task == "rerank" else "max_document_tokens"
        if getattr(options, other_task) is not None:
            model = "a cross-encoder" if self.task == "rerank" else "an embedding model"
            raise InvalidRequestError(other_task, f"cannot apply to {model}")
        if options.dimensions and options.dimensions > self.output_size:
            raise InvalidRequestError("dimensions", f"is {options.dimensions}, but this model has {self.output_size}")
        least = self.texts.num_special + (2 if self.task == "rerank" else 1)
        if options.max_tokens and not least <= options.max_tokens <= self.max_seq_len:
            problem = f"must be from {least} to {self.max_seq_len} for this model, got {options.max_tokens}"
            raise InvalidRequestError("max_tokens", problem)
        if options.prompt_name is not None and options.prompt is not None:
            raise InvalidRequestError("prompt_name", "cannot be set with prompt")
        if options.prompt_name is not None and options.prompt_name not in self.prompts:
            known = ", ".join(self.prompts) or "none"
            raise InvalidRequestError("prompt_name", f"is {options.prompt_name!r}, but this model has {known}")

    def prepare(self, request: Request) -> None:
        assert isinstance(request, PoolingRequest)
        source, options = request.prompt, request.options
        limit = options.max_tokens or self.max_seq_len
        if self.task == "rerank" or isinstance(source, str):
            first, *rest = self._texts(source)
            prompt = self.default_prompt if options.prompt_name is None else self.prompts[options.prompt_name]
            prompt = prompt if options.prompt is None else options.prompt
            tokens = self.texts.encode([prompt + first, *rest], limit, options)
            request.first_pooled = self.texts.prompt_length(prompt) if prompt and not self.pools_prompt else 0
        else:
            tokens = self._given_tokens(source, limit, options)
        if len(tokens.ids) <= request.first_pooled:
            raise InvalidRequestError("input", "has no tokens to embed")
        if not 0 <= min(tokens.ids) <= max(tokens.ids) < self.vocab_size:
            raise InvalidRequestError("input", f"has a token id outside 0 to {self.vocab_size - 1}")
        request.tokens, request.token_ids, request.prompt_length = tokens, tokens.ids, len(tokens.ids)

    def _texts(self, source: Any) -> list[str]:
        if self.task == "rerank" and not isinstance(source, Pair):
            raise InvalidRequestError("input", f"must be a Pair for a cross-encoder, got {type(source).__name__}")
        named = vars(source) if isinstance(source, Pair) else {"input": source}
        return [as_any_text(name, text, MAX_CHARACTERS) for name, text in named.items()]

    def _given_tokens(self, ids: Any, limit: int, options: PoolingParams) -> Tokens:
        """They run as they are: a cut could take a special token that the model needs."""
        if not isinstance(ids, list | tuple):
            raise InvalidRequestError("input", f"must be text or token ids, got {type(ids).__name__}")
        if len(ids) > limit:
            raise too_long(len(ids), limit)
        if not all(issubclass(kind, int | np.integer) and kind is not bool for kind in set(map(type, ids))):
            raise InvalidRequestError("input", "must be text or a flat list of integer token ids")
        if options.prompt or (options.prompt_name and self.prompts[options.prompt_name]):
            raise InvalidRequestError("prompt" if options.prompt else "prompt_name", "cannot apply to token ids")
        return Tokens(list(map(int, ids)), [0] * len(ids))
