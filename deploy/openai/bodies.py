"""What a request may hold. A field that is not listed is refused; `docs/openai.md` explains each."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from engine.params import MAX_TOKEN_LIST

MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_PARTS = 1024  # of one message
MAX_MESSAGES = 16384
MAX_TOOLS = 128
MAX_FIELDS = 256

T = TypeVar("T")
# One report is enough. A million would hold up the server.
Items = Annotated[list[T], Field(fail_fast=True)]
Parts = Annotated[list[T], Field(max_length=MAX_PARTS, fail_fast=True)]
Count = Annotated[int, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Schema = dict[str, Any]
# From the engine's fields to a request's, for errors.
_NAMES = {"num_tokens_to_generate": "max_tokens", "stop_words": "stop", "json_schema": "response_format"}


class Part(BaseModel):
    """Clients send back the messages that they were given, so unknown fields of a part are passed over."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"has {len(fields)} fields; the limit is {MAX_FIELDS}")
        return {name: value for name, value in fields.items() if value is not None}


class TextPart(Part):
    type: Literal["text"]
    text: str


class FunctionCall(Part):
    name: str
    arguments: str


class ToolCall(Part):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Parts[TextPart] = ""
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Parts[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


class Function(Part):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
    description: str | None = None
    parameters: Schema = {}
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _is_object(cls, parameters: Schema) -> Schema:
        if parameters.get("type", "object") != "object":
            raise ValueError("must be the schema of an object")
        return parameters


class Tool(Part):
    type: Literal["function"]
    function: Function


# These two refuse unknown fields, or a schema in the wrong place would go unenforced.
class JsonSchema(Part, extra="forbid"):
    name: str | None = None
    description: str | None = None
    strict: bool = False
    definition: Schema = Field({}, alias="schema")


class ResponseFormat(Part, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("must have a json_schema field if, and only if, its type is json_schema")
        return self


class StreamOptions(Part, extra="forbid"):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(Part, extra="forbid"):
    model: str | None = None


class GenerationBody(Body):
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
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
    response_format: ResponseFormat = ResponseFormat(type="text")
    prompt_cache_key: str | None = None
    priority: int = 0
    # These change no answer.
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    store: Literal[False] = False
    skip_special_tokens: Literal[True] = True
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
    def field_names(self) -> dict[str, str]:
        return _NAMES | {"top_n_logprobs": "logprobs"}

    @property
    def answer_schema(self) -> Schema | None:
        if self.response_format.json_schema is not None:
            return self.response_format.json_schema.definition
        return {"type": "object"} if self.response_format.type == "json_object" else None


class CompletionBody(GenerationBody):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: Count = 16
    logprobs: Count | None = None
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


class Conversation(Body):
    """What the chat template reads."""

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class ChatBody(GenerationBody, Conversation):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    modalities: Items[Literal["text"]] = ["text"]

    @property
    def field_names(self) -> dict[str, str]:
        length = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        own = {"prompt": "messages", "top_n_logprobs": "top_logprobs", "num_tokens_to_generate": length}
        return _NAMES | own | {"grammar": "tools" if self.tools and self.tool_choice != "none" else "response_format"}


class TokenizeBody(Conversation):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []


class DetokenizeBody(Body):
    tokens: Items[Count]
