"""`/v1/chat/completions`."""

from deploy.openai.bodies import ChatBody
from deploy.openai.choices import Choice, ChoicesReply
from deploy.openai.errors import invalid
from deploy.openai.job import Job, choices_params
from deploy.openai.log_probs import LogProbFormat, new_positions
from deploy.openai.prompts import chat_request, chat_tokens, truncated
from deploy.openai.reply import Json
from engine import InferenceEngine, InferenceRequest, StreamOutput
from engine.chat import ChatPrompt, ReplyDelta
from engine.chat.result import new_call_id

_KINDS_OF_DELTA = (("reasoning", "reasoning_content"), ("content",), ("tool_calls",))


def chat_job(body: ChatBody, engine: InferenceEngine, model: str) -> Job:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    prompt = engine.chat_template.prepare(chat_request(body))
    params = prompt.constrain(choices_params(body, max_tokens))
    tokens = truncated(engine, body, chat_tokens(engine.tokenizer, body, prompt.tokens), max_tokens)
    log_probs = LogProbFormat(engine.tokenizer, params, body.top_n, body.return_tokens_as_token_ids)
    choices = [_ChatChoice(body, prompt, tokens, log_probs) for _ in range(body.n)]
    return Job([tokens], params, _ChatReply(body, choices, log_probs, model))


class _ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")
    has_one_prompt = True

    def _parts(self, choice: Json) -> list[Json]:
        """A step can give many tokens. But clients read one kind of field from a delta, and no text beside `stop`."""
        delta, reason = dict(choice["delta"]), choice["finish_reason"]
        deltas = [{name: delta.pop(name) for name in names} for names in _KINDS_OF_DELTA if delta.get(names[0])]
        if not deltas:
            return [choice]
        deltas[0] = delta | deltas[0]  # the role
        if reason in ("stop", "tool_calls"):
            deltas.append({})
        blank = choice | {"logprobs": choice["logprobs"] and choice["logprobs"] | {"content": []}}
        blank |= {"token_ids": []} if "token_ids" in choice else {}
        parts = [(blank if i else choice) | {"delta": each, "finish_reason": None} for i, each in enumerate(deltas)]
        parts[-1]["finish_reason"] = reason
        for part in parts[:-1]:
            part.pop("weights_version", None)  # it comes with the reason
        return parts


class _ChatChoice(Choice):
    def __init__(self, body: ChatBody, prompt: ChatPrompt, tokens: tuple[int, ...], log_probs: LogProbFormat) -> None:
        self.prompt = tokens
        self._body = body
        self._chat = prompt
        self._parser = prompt.new_parser()
        self._log_probs = log_probs
        self._opening: Json = {"role": "assistant", "content": ""}

    def render(self, output: StreamOutput, always: bool) -> Json | None:
        parsed = self._parser.read(output)
        if self._body.stream:
            delta, self._opening = self._opening | _message_fields(parsed), {}
            return {"delta": delta, **self._rest(output)} if delta or always else None
        message = {"role": "assistant", "content": None if parsed.calls else "", "refusal": None}
        message |= (fields := _message_fields(parsed))
        for call in fields.get("tool_calls", ()):
            del call["index"]
        return {"message": message, **self._rest(output)}

    def reasoning_tokens(self, result: InferenceRequest) -> int:
        return self._chat.reasoning_tokens(result.generated_tokens)

    def _rest(self, output: StreamOutput) -> Json:
        log_probs = None
        if self._body.logprobs:
            log_probs = {"content": self._log_probs.entries(new_positions(output)), "refusal": None}
        reason: str | None = output.result.finish_reason if output.result else None
        made_calls = reason == "stop" and self._parser.made_whole_calls
        return {"logprobs": log_probs, "finish_reason": "tool_calls" if made_calls else reason}


def _message_fields(parsed: ReplyDelta) -> Json:
    fields: Json = {"content": parsed.content} if parsed.content else {}
    if parsed.reasoning:
        fields["reasoning"] = fields["reasoning_content"] = parsed.reasoning
    for call in parsed.calls:
        entry: Json = {"index": call.index, "function": {"arguments": call.arguments}}
        if call.name is not None:
            entry |= {"id": new_call_id(), "type": "function"}
            entry["function"]["name"] = call.name
        fields.setdefault("tool_calls", []).append(entry)
    return fields
