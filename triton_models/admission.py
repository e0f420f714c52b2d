"""Turns a call's rows into prompts, and refuses a call that is past a limit before the engine sees it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from engine import InferenceEngine, InvalidRequestError
from engine.execution.prepare import MAX_CHARACTERS_PER_TOKEN
from triton_models.errors import TritonError
from triton_models.wire_format import Answer, Row, decode_json, decode_text, refusal

MAX_REPLY_BYTES = 256 * 2**20
_BYTES_PER_LOGIT = 4
_BYTES_PER_LISTED_TOKEN = 80  # about what one entry of a top-N list takes as JSON
# The outputs with a value for every token of the vocabulary at each new position, and the switch for each.
_NEW_TOKEN_LOGITS = {
    "logits": "output_logits",
    "generation_logits": "output_generation_logits",
    "full_logprob": "all_probs",
    "scores": "output_scores",
}


def is_quick(rows: Sequence[Row]) -> bool:
    """Whether these rows can be admitted and encoded on an event loop without holding up its other work."""
    return not any(
        _needs_tokens(row) or row.params.top_n_logprobs or _NEW_TOKEN_LOGITS.keys() & row.outputs for row in rows
    )


def admit(engine: InferenceEngine, rows: Sequence[Row]) -> list[Answer]:
    limit = MAX_CHARACTERS_PER_TOKEN * engine.max_seq_len
    for row in rows:
        if len(row.prompt) > limit:
            raise TritonError(f"{row.names['prompt']} has {len(row.prompt)} bytes; the limit is {limit}")
    answers = [answer for row in rows for answer in _sequences(_begin(engine, row))]
    _check_reply_size(engine, answers)
    return answers


def _needs_tokens(row: Row) -> bool:
    """Other prompts stay text, for the engine to tokenize."""
    return row.is_chat or _lists_prompt_tokens(row) or bool(row.outputs & {"context_logits", "num_input_tokens"})


def _lists_prompt_tokens(row: Row) -> bool:
    return row.params.top_n_logprobs > 0 and not row.params.skip_prompt_log_probs


def _begin(engine: InferenceEngine, row: Row) -> Answer:
    name = row.names["prompt"]
    text = decode_text(name, row.prompt)
    if not text:
        raise TritonError(f"{name} must not be empty")
    try:
        if row.is_chat:
            expectation = f"{name} must be a JSON list of messages when apply_chat_template is true"
            tokens = engine.tokenizer.apply_chat_template(decode_json(text, expectation))
            return Answer(row, tokens, engine.tokenizer.decode(tokens) if row.echoes else "")
        return Answer(row, engine.tokenizer.encode(text) if _needs_tokens(row) else text, text if row.echoes else "")
    except InvalidRequestError as error:
        raise refusal(error, row.names) from None


def _sequences(first: Answer) -> Iterator[Answer]:
    yield first
    params = first.row.params
    for index in range(1, first.row.num_sequences):
        # Under one seed, all the sequences would be the same.
        own = params if params.seed is None else replace(params, seed=(params.seed + index) % 2**64)
        yield replace(first, row=replace(first.row, params=own))


def _check_reply_size(engine: InferenceEngine, answers: Sequence[Answer]) -> None:
    """Counts on every row running to its full length."""
    logit_positions: dict[str, int] = {}  # by switch; each row of its output is padded to this
    sizes: dict[str, int] = {}
    for answer in answers:
        row, params = answer.row, answer.row.params
        wanted = params.num_tokens_to_generate
        new = engine.max_seq_len if wanted is None else min(wanted, engine.max_seq_len)
        lengths = {switch: new for output, switch in _NEW_TOKEN_LOGITS.items() if output in row.outputs}
        if "context_logits" in row.outputs:
            lengths["output_context_logits"] = len(answer.prompt) + params.add_BOS
        for switch, length in lengths.items():
            logit_positions[switch] = max(logit_positions.get(switch, 1), length)
        if params.top_n_logprobs:
            name = row.names["top_n_logprobs"].partition("[")[0]
            positions = new + (len(answer.prompt) if _lists_prompt_tokens(row) else 0)
            sizes[name] = sizes.get(name, 0) + positions * params.top_n_logprobs * _BYTES_PER_LISTED_TOKEN
    for switch, length in logit_positions.items():
        sizes[switch] = len(answers) * length * engine.vocab_size * _BYTES_PER_LOGIT
    if (total := sum(sizes.values())) > MAX_REPLY_BYTES:
        raise TritonError(
            f"{' and '.join(sizes)} could make the reply {total} bytes long; the limit is {MAX_REPLY_BYTES}. "
            "Ask for fewer tokens or fewer prompts"
        )
