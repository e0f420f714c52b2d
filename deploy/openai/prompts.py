"""A prompt's tokens, found once for all of its answers."""

from engine import InferenceEngine, InvalidRequestError
from engine.coerce import as_text
from engine.errors import PromptTooLongError
from engine.execution.prepare import MAX_CHARACTERS_PER_TOKEN


def prompt_tokens(engine: InferenceEngine, prompt: str | list[int]) -> tuple[int, ...]:
    if not isinstance(prompt, str):
        if prompt and not 0 <= min(prompt) <= max(prompt) < engine.vocab_size:  # an echo decodes them
            raise InvalidRequestError("prompt", f"has a token id outside 0 to {engine.vocab_size - 1}")
        return tuple(prompt)
    if len(prompt) > (limit := MAX_CHARACTERS_PER_TOKEN * engine.max_seq_len):
        raise PromptTooLongError("prompt", f"has {len(prompt)} characters; the limit is {limit}")
    return tuple(engine.tokenizer.encode(as_text("prompt", prompt, limit)))
