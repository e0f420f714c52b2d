"""What a request may hold. A field that is not listed is refused; `docs/openai.md` explains each."""

# ruff: noqa: RUF012 (Pydantic copies a default for each request)

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from deploy.openai.parts import Items, Message, Part, ResponseFormat, Schema, StreamOptions, StructuredOutputs, Tool
from engine.chat.request import MAX_TOOLS, Effort
from engine.params import MAX_TOKEN_LIST, MAX_TOP_N

MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_MESSAGES = 16384

Count = Annotated[int, Field(ge=0)]
TopN = Annotated[int, Field(ge=0, le=MAX_TOP_N)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
ANY_OBJECT = {"type": "object"}


class Constraint(NamedTuple):
    """What one field of a request holds the answer to."""

    field: str
    kind: str  # json, regex, choice or grammar
    value: Any


class Body(Part, extra="forbid"):
    model: str | None = None


class GenerationBody(Body):
    """What every route that generates takes."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: float = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: float = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    include_stop_str_in_output: bool = False
    min_tokens: int = 0
    ignore_eos: bool = False
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Annotated[dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)] = {}
    allowed_token_ids: Items[int] | None = None
    bad_words: Items[str] | None = None
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputs = StructuredOutputs()
    prompt_cache_key: str | None = None
    priority: int = 0
    # These change no answer.
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    spaces_between_special_tokens: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _is_few_biases(cls, bias: Any) -> Any:
        """Pydantic's `max_length` would check every entry first."""
        if isinstance(bias, dict) and len(bias) > MAX_TOKEN_LIST:
            raise ValueError(f"has {len(bias)} entries; the limit is {MAX_TOKEN_LIST}")
        return bias

    @property
    def num_prompts(self) -> int:
        return 1

    @property
    def answers_per_prompt(self) -> int:
        return 1

    @property
    def constraints(self) -> list[Constraint]:
        given = self.structured_outputs
        values = {"json": given.definition, "regex": given.regex, "choice": given.choice, "grammar": given.grammar}
        found = [Constraint(f"structured_outputs.{kind}", kind, value) for kind, value in values.items()]
        found += [Constraint("structured_outputs.json_object", "json", ANY_OBJECT if given.json_object else None)]
        return [constraint for constraint in found if constraint.value is not None]

    @property
    def field_names(self) -> dict[str, str]:
        """From the engine's fields to this request's, for errors."""
        constraint = next((each.field for each in self.constraints), "tools")
        return {"stop_words": "stop", "lora_name": "model", "json_schema": constraint, "grammar": constraint}

    def _grammar_field(self, tools: list[Any], tool_choice: Any) -> dict[str, str]:
        """Tools share one grammar with the answer's format. A given regex or grammar is the likelier fault."""
        is_clients = tool_choice == "auto" and any(each.kind != "json" for each in self.constraints)
        return {"grammar": "tools"} if tools and tool_choice != "none" and not is_clients else {}


class ChoicesBody(GenerationBody):
    """What both completion routes take."""

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    response_format: ResponseFormat = ResponseFormat(type="text")
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[Items[str], Field(min_length=1)] | None = None
    guided_grammar: str | None = None
    prompt_logprobs: TopN | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = None
    truncation_side: Literal["left", "right"] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    store: bool = False  # no route reads a stored completion

    @property
    def answers_per_prompt(self) -> int:
        return self.n

    @property
    def top_n(self) -> int | None:
        """How many alternatives to list beside each new token. None if no log-probs are wanted."""
        raise NotImplementedError

    @property
    def constraints(self) -> list[Constraint]:
        wanted = self.response_format
        schema = wanted.json_schema.definition if wanted.json_schema else ANY_OBJECT
        found = [Constraint("response_format", "json", None if wanted.type == "text" else schema)]
        for kind in ("json", "regex", "choice", "grammar"):
            found.append(Constraint(f"guided_{kind}", kind, getattr(self, f"guided_{kind}")))
        return [constraint for constraint in found if constraint.value is not None] + super().constraints

    @property
    def field_names(self) -> dict[str, str]:
        top_n = (
            "prompt_logprobs" if (self.prompt_logprobs or 0) > (self.top_n or 0) or self.top_n is None else "logprobs"
        )
        return super().field_names | {"num_tokens_to_generate": "max_tokens", "top_n_logprobs": top_n}


class CompletionBody(ChoicesBody):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    add_special_tokens: bool = True
    max_tokens: Count = 16
    logprobs: TopN | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _is_few_prompts(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) > MAX_CHOICES and isinstance(prompt[0], str | list):
            raise ValueError(f"has {len(prompt)} prompts; the limit is {MAX_CHOICES}")
        return prompt

    @property
    def prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_batch else [self.prompt]

    @property
    def num_prompts(self) -> int:
        return len(self.prompts)

    @property
    def top_n(self) -> int | None:
        return self.logprobs


class Conversation(Body):
    """What the chat template reads."""

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None


class ChatBody(ChoicesBody, Conversation):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | TopN = False  # NeMo's examples send a number, as to /v1/completions
    top_logprobs: TopN | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    modalities: Items[Literal["text"]] = ["text"]

    @property
    def top_n(self) -> int | None:
        if not self.logprobs:
            return None
        return self.top_logprobs if self.top_logprobs is not None else 0 if self.logprobs is True else self.logprobs

    @property
    def field_names(self) -> dict[str, str]:
        names = super().field_names | {"prompt": "messages"}
        if self.max_completion_tokens is not None:
            names["num_tokens_to_generate"] = "max_completion_tokens"
        if self.top_logprobs and names["top_n_logprobs"] == "logprobs":
            names["top_n_logprobs"] = "top_logprobs"
        return names | self._grammar_field(self.tools, self.tool_choice)


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Items[Count]
