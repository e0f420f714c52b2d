"""The answer to one request, gathered from an OpenAI reply or from the chunks of a streamed one."""

from typing import Any

from deploy.bulk.errors import Rejection, RowError, ServerFault
from engine.text.top_log_probs import best_by_text


class Generation:
    def __init__(self) -> None:
        self.usage: dict[str, Any] | None = None
        self.reply: Any = None  # the last that was added, which is all of it unless it was streamed
        self.request_id: str | None = None
        self._choices: dict[int, _Choice] = {}

    @classmethod
    def of(cls, reply: Any) -> "Generation":
        answer = cls()
        answer.add(reply)
        return answer

    @property
    def finish_reasons(self) -> list[str | None]:
        return [choice.finish_reason for choice in self._choices.values()]

    def add(self, reply: Any) -> None:
        try:
            if error := reply.get("error"):
                # A stream that has begun can report a failure only in this way.
                is_the_rows = isinstance(error, dict) and (
                    error.get("type") == "invalid_request_error" or error.get("code") == 400
                )
                raise (Rejection if is_the_rows else ServerFault)(f"the server reported: {error_message(reply)}")
            if reply.get("usage"):
                self.usage = {**reply["usage"]}
            for choice in reply.get("choices") or _as_choices(reply):
                self._choices.setdefault(int(choice.get("index") or 0), _Choice()).add(choice)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            raise RowError(f"the reply is not in OpenAI's format: {str(reply)[:200]}") from None
        self.reply = reply

    def samples(self) -> list[dict[str, Any]]:
        """The fields of each choice, for the output row."""
        if not self._choices:
            raise RowError("the reply has no choices")
        return [self._choices[index].fields() for index in sorted(self._choices)]


class _Choice:
    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self._texts: dict[str, list[str]] = {"generation": []}
        self._tool_calls: dict[int, dict[str, Any]] = {}
        self._logprobs: dict[str, list[Any]] = {}

    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {name: "".join(parts) for name, parts in self._texts.items()}
        if self._tool_calls:
            fields["tool_calls"] = [call for _, call in sorted(self._tool_calls.items())]
        return {**fields, "finish_reason": self.finish_reason, **self._logprobs}

    def add(self, choice: dict[str, Any]) -> None:
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        message = choice.get("delta") or choice.get("message") or {}
        content = message.get("content") or choice.get("text")
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content)
        self._add_text("generation", content)
        # Some servers send the same text under both names.
        self._add_text("reasoning_content", message.get("reasoning_content") or message.get("reasoning"))
        self._add_text("refusal", message.get("refusal"))
        for part in message.get("tool_calls") or ():
            self._add_tool_call(part, is_whole=not choice.get("delta"))
        if logprobs := choice.get("logprobs"):
            self._add_logprobs(logprobs)

    def _add_text(self, name: str, text: Any) -> None:
        if not isinstance(text, str | None):
            raise TypeError(name)
        if text:
            self._texts.setdefault(name, []).append(text)

    def _add_tool_call(self, part: dict[str, Any], is_whole: bool) -> None:
        index = None if is_whole else part.get("index")
        if index is None:  # without an index, an id starts the next call
            index = len(self._tool_calls) - (0 if is_whole or part.get("id") else 1)
        blank = {"id": None, "type": "function", "function": {"name": "", "arguments": ""}}
        call = self._tool_calls.setdefault(int(index), part if is_whole else blank)
        if not is_whole:
            call["id"] = part.get("id") or call["id"]
            function, piece = call["function"], part.get("function") or {}
            if piece.get("name") != function["name"]:  # some servers repeat the name, and others split it
                function["name"] += piece.get("name") or ""
            function["arguments"] += piece.get("arguments") or ""

    def _add_logprobs(self, logprobs: dict[str, Any]) -> None:
        if entries := logprobs.get("content"):
            tokens = [entry["token"] for entry in entries]
            values = [entry["logprob"] for entry in entries]
            alternatives = (entry.get("top_logprobs") or [] for entry in entries)
            tops = [best_by_text((each["token"], each["logprob"]) for each in row) for row in alternatives]
        else:
            tokens, values, tops = (logprobs.get(name) or [] for name in ("tokens", "token_logprobs", "top_logprobs"))
        for name, more in (("logprobs", values), ("tokens", tokens), ("top_logprobs", tops)):
            self._logprobs.setdefault(name, []).extend(more)


def _as_choices(reply: dict[str, Any]) -> list[dict[str, Any]]:
    """Of the other routes that a batch file can name."""
    if reply.get("object") == "response":
        parts = [part for item in reply["output"] if item["type"] == "message" for part in item["content"]]
        reason = "length" if reply.get("status") == "incomplete" else "stop"
        return [{"message": {"content": parts}, "finish_reason": reason}]
    return [{"finish_reason": "stop"}] if reply.get("data") and "embedding" in reply["data"][0] else []


def error_message(reply: Any) -> str:
    """Servers nest it in different ways."""
    while isinstance(reply, dict) and (inner := reply.get("error") or reply.get("message") or reply.get("detail")):
        reply = inner
    return " ".join(str(reply)[:500].split())
