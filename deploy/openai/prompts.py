"""A prompt's tokens, found once for all of its answers."""

from deploy.openai.bodies import ChoicesBody, Conversation
from engine import InferenceEngine, InvalidRequestError
from engine.chat import ChatRequest
from engine.coerce import as_text
from engine.errors import PromptTooLongError
from engine.execution.prepare import MAX_CHARACTERS_PER_TOKEN
from engine.text.tokenizer import Tokenizer

_CHAT_FIELDS = {*Conversation.model_fields, "tool_choice", "parallel_tool_calls"} - {"model", "add_special_tokens"}


def chat_request(body: Conversation) -> ChatRequest:
    return ChatRequest(**body.model_dump(include=_CHAT_FIELDS, exclude_unset=True))


def chat_tokens(tokenizer: Tokenizer, body: Conversation, tokens: list[int]) -> list[int]:
    """A template writes its own special tokens, so asking for them adds at most a missing BOS."""
    adds_bos = body.add_special_tokens and tokenizer.encode("")[:1] == [tokenizer.pretrained.bos_token_id]
    return tokenizer.with_bos(tokens) if adds_bos else tokens


def encode_prompt(engine: InferenceEngine, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) > (limit := MAX_CHARACTERS_PER_TOKEN * engine.max_seq_len):
        raise PromptTooLongError("prompt", f"has {len(text)} characters; the limit is {limit}")
    return engine.tokenizer.encode(text and as_text("prompt", text, limit), add_special_tokens=add_special_tokens)


def completion_tokens(
    engine: InferenceEngine, body: ChoicesBody, prompt: str | list[int], add_special_tokens: bool
) -> list[int]:
    if not prompt:
        raise InvalidRequestError("prompt", "must not be empty")
    if not isinstance(prompt, str):
        if not 0 <= min(prompt) <= max(prompt) < engine.vocab_size:  # an echo decodes them
            raise InvalidRequestError("prompt", f"has a token id outside 0 to {engine.vocab_size - 1}")
        return prompt
    if body.truncate_prompt_tokens is not None:  # what cannot fit need not be tokenized
        limit = MAX_CHARACTERS_PER_TOKEN * engine.max_seq_len
        prompt = prompt[:limit] if body.truncation_side == "right" else prompt[-limit:]
    return encode_prompt(engine, prompt, add_special_tokens)


def truncated(engine: InferenceEngine, body: ChoicesBody, tokens: list[int], max_tokens: int | None) -> tuple[int, ...]:
    keep = body.truncate_prompt_tokens
    if keep == -1:
        keep = max(1, engine.max_seq_len - (1 if max_tokens is None else max_tokens))
    if keep is None or len(tokens) <= keep:
        return tuple(tokens)
    if body.truncation_side == "right":
        return tuple(tokens[:keep])
    # As a tokenizer truncates: many models answer badly without their BOS.
    keeps_bos = body.truncation_side is None and tokens[0] == getattr(engine.tokenizer.pretrained, "bos_token_id", None)
    return (*tokens[:keeps_bos], *tokens[len(tokens) - keep + keeps_bos :])
