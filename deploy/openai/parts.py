"""The objects inside a request's body: messages, tools and formats."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from engine.chat.tools import NAME

MAX_PARTS = 1024  # of one message
MAX_FIELDS = 256

T = TypeVar("T")
# One report is enough. A million would hold up the server.
Items = Annotated[list[T], Field(fail_fast=True)]
Parts = Annotated[list[T], Field(max_length=MAX_PARTS, fail_fast=True)]
Role = Annotated[str, Field(pattern=r"^[A-Za-z0-9_. -]{1,64}$")]
Schema = dict[str, Any]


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


class ContentPart(Part):
    type: Literal["text", "refusal", "thinking", "reasoning"]
    text: str | None = None
    refusal: str | None = None
    thinking: str | Parts[TextPart] | None = None  # Mistral's clients send the list

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if isinstance(self.thinking, list):
            self.thinking = "".join(part.text for part in self.thinking)
        if getattr(self, field := "text" if self.type == "reasoning" else self.type) is None:
            raise ValueError(f"needs a {field} field, as its type is {self.type}")
        return self


class FunctionCall(Part):
    name: str
    arguments: str


class ToolCall(Part):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Part):
    role: Role
    content: str | Parts[ContentPart] = ""
    refusal: str | None = None
    thinking: str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Parts[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Function(Part):
    name: Annotated[str, Field(pattern=f"^{NAME.pattern}$")]
    description: str | None = None
    parameters: Schema = {}
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _is_object(cls, parameters: Schema) -> Schema:
        kind = parameters.get("type", "object")
        if "object" not in (kind if isinstance(kind, list) else [kind]):
            raise ValueError("must be the schema of an object")
        return parameters


class Tool(Part):
    type: Literal["function"]
    function: Function


# These refuse unknown fields, or a schema in the wrong place would go unenforced.
class JsonSchema(Part, extra="forbid"):
    name: str | None = None
    description: str | None = None
    strict: bool = False
    definition: Schema = Field({}, alias="schema")


class ResponseFormat(Part, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("must have a json_schema field if, and only if, its type is json_schema")
        return self


class StructuredOutputs(Part, extra="forbid"):
    definition: Schema | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False  # JSON never has free whitespace


class StreamOptions(Part, extra="forbid"):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False
