"""What NeMo Export-Deploy's three classes for language models have in common."""

import dataclasses
import json
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NoReturn

from engine import InferenceEngine
from engine.config import EngineConfig
from engine.execution.prepare import MAX_CHARACTERS_PER_TOKEN
from engine.text.lazy_tokenizer import as_transformers
from triton_models import nemo
from triton_models.errors import TritonError
from triton_models.generate_override import complete_through
from triton_models.llm import LLMDeployable
from triton_models.overlapping import is_overridden
from triton_models.wire_format import Row, SequenceState, decode_text

ENGINE_OPTIONS = tuple(field.name for field in dataclasses.fields(EngineConfig))
SERVING_OPTIONS = ("request_timeout", "primary_format")
SEVERAL_GPUS = "to spread a model over several GPUs, pass tensor_parallel_size=N and start one process"


class NemoDeployable(LLMDeployable):
    """Owns its engine, which `close()` frees. Requests go through those of NeMo's methods that a subclass overrides."""

    _generating_methods: ClassVar[tuple[str, ...]] = ("generate",)
    _chat_methods: ClassVar[tuple[str, ...]] = ("apply_chat_template",)

    def __init__(self, engine: InferenceEngine, **serving: Any) -> None:
        try:
            super().__init__(engine, **serving)
        except Exception:
            engine.close()
            raise

    @cached_property
    def tokenizer(self) -> Any:
        """Of transformers, or None."""
        return as_transformers(self.engine.tokenizer.pretrained)

    def close(self) -> None:
        self.engine.close()

    def apply_chat_template(
        self, messages: str | Sequence[Mapping[str, Any]], add_generation_prompt: bool = True
    ) -> str:
        """The prompt for a list of messages, which may come as JSON text."""
        if self.engine.tokenizer.pretrained is None:
            raise ValueError("this model has no tokenizer, and so no chat template")
        messages = json.loads(messages) if isinstance(messages, str) else messages
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_generation_prompt)

    def generate_other_ranks(self) -> NoReturn:
        raise RuntimeError(f"generate_other_ranks cannot apply, as there is no torchrun here: {SEVERAL_GPUS}")

    @abstractmethod
    def _run_override(self, sequences: Sequence[SequenceState]) -> None:
        """Completes rows that share their settings, through the methods that a subclass may override."""

    def _complete(self, sequences: Sequence[SequenceState]) -> None:
        if self._overrides_generate():
            complete_through(self._run_override, sequences)
        else:
            super()._complete(sequences)

    def _overrides_generate(self) -> bool:
        return any(is_overridden(self, name) for name in self._generating_methods)

    def _admit(self, rows: Sequence[Row]) -> list[SequenceState]:
        if any(row.is_chat for row in rows) and any(is_overridden(self, name) for name in self._chat_methods):
            rows = list(map(self._templated, rows))
        return super()._admit(rows)

    def _templated(self, row: Row) -> Row:
        limit = MAX_CHARACTERS_PER_TOKEN * self.engine.max_seq_len
        if not row.is_chat or not isinstance(row.prompt, bytes) or len(row.prompt) > limit:
            return row
        name = row.names["prompt"]
        try:
            prompt = self.apply_chat_template(self._messages(decode_text(name, row.prompt))).encode()
        except (ValueError, RecursionError) as error:
            raise TritonError(f"{name} must be a JSON list of messages that fits the chat template: {error}") from None
        return dataclasses.replace(row, prompt=prompt, is_chat=False)

    def _messages(self, text: str) -> Any:
        return json.loads(text)

    def _ray_values(self, inputs: Mapping[str, Any], supported: Collection[str]) -> dict[str, Any]:
        values = {name: value for name, value in inputs.items() if value is not None and name != "prompts"}
        if unsupported := [name for name in values if name not in supported]:
            raise ValueError(f"ray_infer_fn does not support {', '.join(unsupported)}")
        return values

    def _answer_values(self, prompts: Any, values: Mapping[str, Any]) -> list[SequenceState]:
        """Answers as if a client had sent these values as tensors, the same for each prompt."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        texts = [prompt if isinstance(prompt, str) else json.dumps(prompt) for prompt in prompts]
        rows = [
            nemo.decode_row({**values, "prompts": text.encode()}, index, self.request_timeout)
            for index, text in enumerate(texts)
        ]
        if sequences := self._admit(rows):
            self._complete(sequences)
        return sequences


def take(options: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Removes the options of those names, and returns them."""
    return {name: options.pop(name) for name in names if name in options}


def with_renamed(options: Mapping[str, Any], renamed: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
    """`renamed` has, for an option of the engine, NeMo's name and value. Raises if both are set and differ."""
    merged = dict(options)
    for option, (name, value) in renamed.items():
        if value is not None and merged.setdefault(option, value) != value:
            raise ValueError(f"{name} and {option} are the same setting but differ; pass only one")
    return merged
