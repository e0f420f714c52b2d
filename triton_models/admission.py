"""Turns a call's rows into prompts, and refuses a call that is past a limit before the engine sees it."""

from collections.abc import Sequence
from dataclasses import fields, replace

from engine import InferenceEngine, InvalidRequestError
from engine.api.samples import params_per_sample
from engine.chat import ChatRequest
from engine.execution.prepare import MAX_CHARACTERS_PER_TOKEN
from triton_models.deployable import Call
from triton_models.errors import TritonError
from triton_models.wire_format import Row, SequenceState, decode_json, decode_text, refusal

MAX_REPLY_BYTES = 256 * 2**20
_SMALL_CALL_VALUES = 512
_SMALL_CALL_BYTES = 4096
_BYTES_PER_LOGIT = 4
_BYTES_PER_LISTED_TOKEN = 80  # about what one entry of a top-N list takes as JSON, by text and by id
# The outputs with a value for every token of the vocabulary at each new position, and the switch for each.
_NEW_TOKEN_LOGITS = {
    "logits": "output_logits",
    "generation_logits": "output_generation_logits",
    "full_logprob": "all_probs",
    "scores": "output_scores",
}


def is_small(call: Call) -> bool:
    """Whether it can be decoded on an event loop. Word lists and biases take time to check."""
    if sum(tensor.size for tensor in call.inputs.values()) > _SMALL_CALL_VALUES:
        return False
    texts = [*call.inputs.get("sampling_parameters", ()), *call.parameters.values()]
    return sum(len(text) for text in texts if isinstance(text, str | bytes)) <= _SMALL_CALL_BYTES


def is_quick(rows: Sequence[Row]) -> bool:
    """Whether these rows can be admitted and encoded on an event loop without holding up its other work."""
    return not any(
        _needs_tokens(row) or row.params.top_n_logprobs or _NEW_TOKEN_LOGITS.keys() & row.outputs for row in rows
    )


def admit(engine: InferenceEngine, rows: Sequence[Row]) -> list[SequenceState]:
    limit = MAX_CHARACTERS_PER_TOKEN * engine.max_seq_len
    for row in rows:
        if isinstance(row.prompt, list) and len(row.prompt) > engine.max_seq_len:
            raise TritonError(f"{row.names['prompt']} has {len(row.prompt)} tokens; the limit is {engine.max_seq_len}")
        if len(row.prompt) > limit:
            raise TritonError(f"{row.names['prompt']} has {len(row.prompt)} bytes; the limit is {limit}")
    sequences = [sequence for row in rows for sequence in _sequences(_begin(engine, row))]
    _check_reply_size(engine, sequences)
    return sequences


def _needs_tokens(row: Row) -> bool:
    """Other prompts stay text, for the engine to tokenize."""
    counts_tokens = _lists_prompt_tokens(row) or bool(row.outputs & {"context_logits", "num_input_tokens"})
    return row.is_chat or row.num_sequences > 1 or counts_tokens


def _lists_prompt_tokens(row: Row) -> bool:
    return row.params.top_n_logprobs > 0 and not row.params.skip_prompt_log_probs


def _begin(engine: InferenceEngine, row: Row) -> SequenceState:
    name = row.names["prompt"]
    if not row.prompt:
        raise TritonError(f"{name} must not be empty")
    try:
        if isinstance(row.prompt, list):
            if row.is_chat:
                raise TritonError(f"{name} cannot be used with apply_chat_template, which needs text")
            if not 0 <= min(row.prompt) <= max(row.prompt) < engine.vocab_size:
                raise TritonError(f"{name} has a token id outside 0 to {engine.vocab_size - 1}")
            tokens = row.prompt
        elif row.is_chat:
            expectation = f"{name} must be a JSON list of messages when apply_chat_template is true"
            conversation = decode_json(decode_text(name, row.prompt), expectation)
            if "message" in row.outputs:
                return _begin_chat(engine, row, conversation)
            tokens = engine.tokenizer.apply_chat_template(conversation)
        else:
            text = decode_text(name, row.prompt)
            return SequenceState(
                row, engine.tokenizer.encode(text) if _needs_tokens(row) else text, text if row.echoes else ""
            )
        return SequenceState(row, tokens, engine.tokenizer.decode(tokens) if row.echoes else "")
    except InvalidRequestError as error:
        raise refusal(error, row.names) from None


def _begin_chat(engine: InferenceEngine, row: Row, conversation: object) -> SequenceState:
    given = conversation if isinstance(conversation, dict) else {"messages": conversation}
    known = [field.name for field in fields(ChatRequest)]
    if "messages" not in given or given.keys() - known:
        raise TritonError(f"{row.names['prompt']} must have messages, and may have only {', '.join(known[1:])}")
    chat = engine.chat_template.prepare(ChatRequest(**given))
    echo = engine.tokenizer.decode(chat.tokens) if row.echoes else ""
    return SequenceState(replace(row, params=chat.constrain(row.params)), chat.tokens, echo, chat=chat)


def _sequences(first: SequenceState) -> list[SequenceState]:
    samples = params_per_sample(first.row.params, first.row.num_sequences)
    return [first, *(replace(first, row=replace(first.row, params=params)) for params in samples[1:])]


def _check_reply_size(engine: InferenceEngine, sequences: Sequence[SequenceState]) -> None:
    """Counts on every row running to its full length."""
    logit_positions: dict[str, int] = {}  # by switch; each row of its output is padded to this
    sizes: dict[str, int] = {}
    for sequence in sequences:
        row, params = sequence.row, sequence.row.params
        wanted = params.num_tokens_to_generate
        new = engine.max_seq_len if wanted is None else min(wanted, engine.max_seq_len)
        lengths = {switch: new for output, switch in _NEW_TOKEN_LOGITS.items() if output in row.outputs}
        if "context_logits" in row.outputs:
            lengths["output_context_logits"] = len(sequence.prompt) + params.add_BOS
        for switch, length in lengths.items():
            logit_positions[switch] = max(logit_positions.get(switch, 1), length)
        if params.top_n_logprobs:
            name = row.names["top_n_logprobs"].partition("[")[0]
            positions = new + (len(sequence.prompt) if _lists_prompt_tokens(row) else 0)
            sizes[name] = sizes.get(name, 0) + positions * params.top_n_logprobs * _BYTES_PER_LISTED_TOKEN
    for switch, length in logit_positions.items():
        sizes[switch] = len(sequences) * length * engine.vocab_size * _BYTES_PER_LOGIT
    if (total := sum(sizes.values())) > MAX_REPLY_BYTES:
        raise TritonError(
            f"{' and '.join(sizes)} could make the reply {total} bytes long; the limit is {MAX_REPLY_BYTES}. "
            "Ask for fewer tokens or fewer prompts"
        )
