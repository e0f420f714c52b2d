"""Valid inputs are served. Whatever else Triton lets through is served too, or refused as the client's fault."""

import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.triton_models.support import PROMPT, replies, vllm_tensors
from triton_models import TritonError, nemo, nemo_vllm, vllm_backend, vllm_parameters

FORMATS = {"llm": nemo.UNARY, "llm_stream": nemo.STREAM, "llm_vllm": nemo_vllm.FORMAT}
LENGTHS = ("max_length", "max_output_len", "max_tokens")

TEXTS = st.text(st.characters(exclude_categories=()), max_size=4) | st.just("\ud800")
KEYS = st.sampled_from(["json", "regex", "choice", "grammar", "type", "json_schema", "schema", "1", "²"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2) | inner.map(json.dumps),
    max_leaves=4,
)
CHATS = st.lists(st.fixed_dictionaries({"role": st.just("user") | JSON, "content": TEXTS | JSON}), max_size=2)
BYTES = st.just(b"Hi") | st.binary(max_size=4) | CHATS.map(lambda chat: json.dumps(chat).encode())
ELEMENTS = {
    bytes: BYTES,
    np.bool_: st.booleans(),
    np.int32: st.integers(-2, 3),
    np.int64: st.integers(-1, 3) | st.integers(-(2**63), 2**63 - 1),
    np.float32: st.floats(0, 2, width=32) | st.floats(width=32),
}


def check(engine, model, wire, tensors):
    """Returns whether it was served."""
    try:
        answers = replies(engine, model, tensors)
    except TritonError as error:
        # A bias can ban every token, which shows only when one has to be chosen.
        assert error.code in ("INVALID_ARG", "NOT_FOUND") or "no token can be chosen" in str(error)
        return False
    declared = {output.name: np.dtype(object if output.dtype is bytes else output.dtype) for output in wire.outputs}
    assert answers
    for reply in answers:
        assert {name: tensor.dtype for name, tensor in reply.items()}.items() <= declared.items()
        assert not wire.batched or {len(tensor) for tensor in reply.values()} == {len(tensors["prompts"])}
    return True


@settings(max_examples=250)
@given(st.sampled_from(list(FORMATS)), st.integers(1, 3), st.data())
def test_nemos_tensors(engine, model, rows, data):
    wire = FORMATS[model]
    tensors = {"prompts": np.full((rows, 1), b"Hi", object), "max_tokens": np.full((rows, 1), 2)}
    inputs = [each for each in wire.inputs if each.name not in LENGTHS]
    for each in data.draw(st.lists(st.sampled_from(inputs), max_size=4)):
        shape = (rows, data.draw(st.sampled_from([1] * 8 + [0, 2])))
        dtype = object if each.dtype is bytes else each.dtype
        tensors[each.name] = data.draw(arrays(dtype, shape, elements=ELEMENTS[each.dtype]))
    check(engine, model, wire, tensors)


VALID = {
    "top_k": st.integers(0, 100),
    "top_p": st.floats(0, 1, width=32),
    "temperature": st.just(0.0) | st.floats(0.125, 2, width=32),
    "seed": st.integers(0, 2**63 - 1),
    "min_tokens": st.integers(0, 2),
    "repetition_penalty": st.floats(0.5, 2, width=32),
    **dict.fromkeys(("n_top_logprobs", "n_log_probs", "n_prompt_log_probs"), st.integers(0, 5)),
    **dict.fromkeys(("end_strings", "bad_words_list"), st.text(max_size=3).map(str.encode)),
    "prompts": st.text("ab 潮\n🌊", min_size=1, max_size=6).map(str.encode),
}


@settings(max_examples=60)
@given(st.sampled_from(list(FORMATS)), st.integers(1, 3), st.data())
def test_valid_tensors_are_served(engine, model, rows, data):
    wire = FORMATS[model]
    tensors = {"prompts": np.full((rows, 1), b"Hi", object), "max_tokens": np.full((rows, 1), 2)}
    switches = [each for each in wire.inputs if each.dtype is np.bool_ and each.name != "apply_chat_template"]
    for each in data.draw(
        st.lists(st.sampled_from([*(each for each in wire.inputs if each.name in VALID), *switches]))
    ):
        dtype = object if each.dtype is bytes else each.dtype
        tensors[each.name] = data.draw(arrays(dtype, (rows, 1), elements=VALID.get(each.name, st.booleans())))
    assert check(engine, model, wire, tensors)


@settings(max_examples=30)
@given(
    st.fixed_dictionaries(
        {"max_tokens": st.just(2)},
        optional={
            **{name: VALID[name] for name in VALID if name in vllm_parameters._FIELDS},
            "n": st.integers(1, 3),
            "logprobs": st.integers(0, 3),
        },
    ),
    st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": st.text("ab 潮", max_size=4)}), min_size=1),
    st.sets(st.sampled_from([name for name in vllm_backend._SWITCHES if name != "apply_chat_template"])),
)
def test_valid_chats_and_sampling_parameters_are_served(engine, sent, chat, switches):
    switches -= {"return_message"} if "stream" in switches else set()
    tensors = vllm_tensors(json.dumps(chat), sent, apply_chat_template=True, **dict.fromkeys(switches, True))
    assert check(engine, "llm_generate", vllm_backend.FORMAT, tensors)


@settings(max_examples=60)
@given(CHATS | JSON)
def test_chats(engine, chat):
    tensors = vllm_tensors(json.dumps(chat), {"max_tokens": 1}, apply_chat_template=True)
    check(engine, "llm_generate", vllm_backend.FORMAT, tensors)


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(["messages", "tools", "tool_choice", "reasoning_effort", "other"]), JSON))
def test_chats_with_options(engine, options):
    chat = json.dumps({"messages": [{"role": "user", "content": "a"}], **options})
    tensors = vllm_tensors(chat, {"max_tokens": 1}, apply_chat_template=True, return_message=True)
    check(engine, "llm_generate", vllm_backend.FORMAT, tensors)


NAMES = [*vllm_parameters._FIELDS, *vllm_parameters._CONSTRAINTS, "n", "logprobs", "best_of", "ignore_eos"]


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(NAMES), JSON, max_size=2), st.sets(st.sampled_from(vllm_backend._SWITCHES)))
def test_sampling_parameters(engine, sent, switches):
    switches = dict.fromkeys(switches - {"apply_chat_template"}, True)
    tensors = vllm_tensors(PROMPT, sent | {"max_tokens": 2}, **switches)
    check(engine, "llm_generate", vllm_backend.FORMAT, tensors)
