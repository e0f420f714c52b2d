"""Makes a chat of a request to `/v1/responses`."""

from typing import Any

from pydantic_core import to_json

from deploy.openai.errors import invalid
from deploy.openai.job import Job, sampling_params
from deploy.openai.log_probs import LogProbFormat
from deploy.openai.reply import Json
from deploy.openai.responses.body import AllowedTools, FunctionName, ResponsesBody
from deploy.openai.responses.conversation import as_messages, conversation, read_item, with_instructions
from deploy.openai.responses.reply import ResponseReply
from deploy.openai.responses.store import ResponseStore, Stored
from engine import InferenceEngine
from engine.chat import ChatRequest


def response_job(body: ResponsesBody, engine: InferenceEngine, model: str, store: ResponseStore) -> Job:
    messages = conversation(body, store)
    tools, tool_choice = _chat_tools(body)
    request = ChatRequest(
        with_instructions(messages, body.instructions),
        tools=tools,
        tool_choice=tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    prompt = engine.chat_template.prepare(request)
    own = {"return_log_probs": body.wants_log_probs, "top_n_logprobs": body.top_logprobs}
    params = prompt.constrain(sampling_params(body, num_tokens_to_generate=body.max_output_tokens, **own))

    def keep(response: Json, output: list[Json]) -> None:
        items = {item["id"]: to_json(item) for item in output}
        answer = as_messages(map(read_item, items.values()))
        store.add(response["id"], Stored(to_json(response), to_json(messages + answer), items))

    log_probs = LogProbFormat(engine.tokenizer, params, body.top_logprobs)
    return Job([tuple(prompt.tokens)], params, ResponseReply(body, prompt, log_probs, model, keep))


def _chat_tools(body: ResponsesBody) -> tuple[list[Json], Any]:
    tools = body.tools
    choice: Any = body.tool_choice
    if isinstance(choice, FunctionName):
        choice = {"type": "function", "function": {"name": choice.name}}
    elif isinstance(choice, AllowedTools):
        allowed = {tool.name for tool in choice.tools}
        if unknown := allowed - {tool.name for tool in tools}:
            raise invalid("tool_choice", f"names {min(unknown)}, which is not among the tools")
        tools, choice = [tool for tool in tools if tool.name in allowed], choice.mode
    functions = [tool.model_dump(exclude_unset=True, exclude={"type"}) for tool in tools]
    return [{"type": "function", "function": function} for function in functions], choice
