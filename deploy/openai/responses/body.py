"""What a request to `/v1/responses` may hold."""

# ruff: noqa: RUF012 (Pydantic copies a default for each request)

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from deploy.openai.bodies import ANY_OBJECT, MAX_MESSAGES, Constraint, Count, GenerationBody
from deploy.openai.parts import Function, Items, Part, Parts, Role, Schema
from engine.chat.request import MAX_TOOLS, Effort

MAX_TOP_LOG_PROBS = 20  # as at OpenAI, since a stream sends each five times
LOG_PROBS = "message.output_text.logprobs"


class TextContent(Part):
    type: Literal["input_text", "output_text", "text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if getattr(self, field := "refusal" if self.type == "refusal" else "text") is None:
            raise ValueError(f"needs a {field} field, as its type is {self.type}")
        return self


class Thought(Part):
    text: str


class MessageItem(Part):
    role: Role
    content: str | Parts[TextContent]


class CallItem(Part):
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Part):
    call_id: str
    output: str | Parts[TextContent]


class ReasoningItem(Part):
    content: Parts[Thought] = []
    summary: Parts[Thought] = []


class ItemReference(Part):
    id: str


def _item_type(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    is_reference = "id" in item and "role" not in item and "content" not in item
    return str(item.get("type") or ("item_reference" if is_reference else "message"))


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[ItemReference, Tag("item_reference")],
    Discriminator(
        _item_type,
        custom_error_type="item_type",
        custom_error_message="It can only be a message, function_call, function_call_output, reasoning or reference",
    ),
]


class FunctionName(Part):
    type: Literal["function"]
    name: str


class FunctionTool(Function):
    type: Literal["function"]


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[FunctionName], Field(max_length=MAX_TOOLS, fail_fast=True)]


class TextFormat(Part, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool = False
    definition: Schema | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("must have a schema field if, and only if, its type is json_schema")
        return self


class Text(Part, extra="forbid"):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class Reasoning(Part, extra="forbid"):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesBody(GenerationBody):
    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | FunctionName | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOG_PROBS)] = 0
    chat_template_kwargs: dict[str, Any] = {}
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    @property
    def wants_log_probs(self) -> bool:
        return self.top_logprobs > 0 or LOG_PROBS in self.include

    @property
    def constraints(self) -> list[Constraint]:
        wanted = self.text.format
        schema = ANY_OBJECT if wanted.definition is None else wanted.definition
        return ([] if wanted.type == "text" else [Constraint("text.format", "json", schema)]) + super().constraints

    @property
    def field_names(self) -> dict[str, str]:
        names = super().field_names | {
            "prompt": "input",
            "messages": "input",
            "num_tokens_to_generate": "max_output_tokens",
            "top_n_logprobs": "top_logprobs",
            "reasoning_effort": "reasoning.effort",
        }
        return names | self._grammar_field(self.tools, self.tool_choice)
