"""Detokenizing, stop strings and chat templates, with a byte-level and a SentencePiece tokenizer."""

import copy

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from engine import InvalidRequestError, SamplingParams
from engine.text.offsets import DecodedOffsets, offsets_in
from engine.text.output import OutputText
from engine.text.stop_strings import StopStrings
from engine.text.tokenizer import Tokenizer
from tests.checkpoints import save_tiny
from tests.engine.support import add, greedy
from tests.engine.text.support import sentencepiece

FRAGMENTS = ["a", "b", " ", "  ", " the", "\n", ".", "é", "中", "文", "日本語", "🙂", "👩‍👩‍👧", "\ufffd."]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=12).map("".join)
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "你好 🙂"}]


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, smollm):
    return Tokenizer(AutoTokenizer.from_pretrained(smollm) if request.param == "byte-level" else sentencepiece())


def pieces_of(tokenizer, prompt, tokens, **options):
    output, pieces = OutputText(tokenizer, prompt, SamplingParams(**options)), []
    for count, token in enumerate(tokens, 1):
        pieces.append(output.push(token, may_stop=True, is_last=count == len(tokens), is_stop_token=False))
        if output.stopped:
            break
    return pieces


def decode(tokenizer, tokens):
    return tokenizer.pretrained.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def cut_at_stop(text, stops, keep_stop):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end if keep_stop else end - max(lengths)]
    return text


@given(prompt=TEXTS, answer=TEXTS)
@example(prompt="a\ufffd", answer="the")
def test_pieces_are_whole_characters_that_continue_the_prompt(tokenizer, prompt, answer):
    prompt, tokens = tokenizer.encode(prompt), tokenizer.encode(answer, add_special_tokens=False)
    assert decode(tokenizer, prompt) + "".join(pieces_of(tokenizer, prompt, tokens)) == decode(
        tokenizer, prompt + tokens
    )


@given(answer=TEXTS, data=st.data())
def test_special_tokens_and_padding_ids_change_no_text(tokenizer, answer, data):
    prompt, tokens = [tokenizer.pretrained.bos_token_id], tokenizer.encode(answer, add_special_tokens=False)
    for silent in (tokenizer.pretrained.eos_token_id, tokenizer.size + 3):
        tokens.insert(data.draw(st.integers(0, len(tokens))), silent)
    assert "".join(pieces_of(tokenizer, prompt, tokens)) == answer


@given(tokens=st.lists(st.integers(17, 300) | st.integers(140, 260) | st.integers(17, 49151), max_size=60))
def test_any_byte_level_tokens_decode_as_the_tokenizer_does(text_engine, tokens):
    assert "".join(pieces_of(text_engine.tokenizer, [30], tokens)) == decode(text_engine.tokenizer, tokens)


@given(prompt=TEXTS, tokens=st.lists(st.integers(0, 300) | st.integers(140, 260), max_size=60))
def test_remembered_texts_are_those_that_decoding_in_context_gives(tokenizer, prompt, tokens):
    assert tokenizer.decodes_by_token
    forgetful = copy.copy(tokenizer)
    forgetful.decodes_by_token, prompt = False, tokenizer.encode(prompt)
    for _ in range(2):  # the second time from memory
        assert pieces_of(tokenizer, prompt, tokens) == pieces_of(forgetful, prompt, tokens)


def test_a_run_of_broken_bytes_is_not_held_back_for_ever(tokenizer):
    lead_byte = tokenizer.encode("a\U00010348", add_special_tokens=False)[1]
    pieces = pieces_of(tokenizer, tokenizer.encode("a"), [lead_byte] * 100)
    assert "".join(pieces) == "\ufffd" * 100 and len("".join(pieces[:50])) > 30


@given(
    chunks=st.lists(st.text("ab🙂", max_size=4), max_size=10),
    stops=st.lists(st.text("ab🙂", min_size=1, max_size=4), min_size=1, max_size=3),
    keep_stop=st.booleans(),
)
def test_stop_strings_do_not_depend_on_how_the_text_is_split(chunks, stops, keep_stop):
    matcher, shown = StopStrings(stops, keep_stop), ""
    for chunk in chunks:
        shown += matcher.push(chunk)
        if matcher.found:
            break
        assert not matcher.held or any(stop.startswith(matcher.held) for stop in stops)
    assert shown + matcher.held == cut_at_stop("".join(chunks), stops, keep_stop)
    assert matcher.found == any(stop in "".join(chunks) for stop in stops)


@given(answer=TEXTS, stops=st.lists(st.text("ab t中文🙂", min_size=1, max_size=2), min_size=1, max_size=3))
def test_stop_strings_match_text_not_tokens(tokenizer, answer, stops):
    tokens = tokenizer.encode(answer, add_special_tokens=False)
    pieces = pieces_of(tokenizer, [tokenizer.pretrained.bos_token_id], tokens, stop_words=stops)
    assert "".join(pieces) == cut_at_stop(answer, stops, keep_stop=False)


def test_a_special_token_can_be_a_stop_string_or_part_of_one(tokenizer):
    mark, special = tokenizer.pretrained.bos_token, tokenizer.pretrained.bos_token_id
    a, b = (tokenizer.encode(text, add_special_tokens=False)[-1:] for text in ("a.", "ab b"))
    before, after = tokenizer.token_text(*a), tokenizer.token_text(*b)

    def text(*stops, tokens=(*a, special, *b, *a), **options):
        return "".join(pieces_of(tokenizer, a, tokens, stop_words=stops, **options))

    assert text(mark) == text(mark + after) == before
    assert text(before + mark) == ""
    assert text(mark, detokenize_stop_sequence=True) == before + mark
    assert text(mark + "x") == text(mark[:2]) == before + after + before
    assert text(mark + "x", tokens=[*a, special]) == before
    assert text(mark + "x", after, tokens=[special, special, *a, *b]) == before


def test_special_tokens_show_when_asked_for(tokenizer):
    bos, eos = tokenizer.pretrained.bos_token_id, tokenizer.pretrained.eos_token_id
    the = tokenizer.encode("a the")[-1]

    def text(**options):
        return "".join(pieces_of(tokenizer, [the], [bos, the, eos, tokenizer.size + 3], **options))

    assert text() == " the"
    assert text(skip_special_tokens=False) == f"{tokenizer.pretrained.bos_token} the{tokenizer.pretrained.eos_token}"
    assert text(visible_token_ids=[eos]) == f" the{tokenizer.pretrained.eos_token}"


@given(text=TEXTS.filter(lambda text: "\ufffd" not in text), special=st.booleans())
@example(text="a the", special=True)
def test_each_token_is_found_at_its_offset(tokenizer, text, special):
    text += (tokenizer.pretrained.eos_token + "a") * special
    tokens = tokenizer.encode(text)
    decoded = list(map(DecodedOffsets(tokenizer, (), lambda token: True).push, tokens))
    for whole, offsets in ((text, offsets_in(tokenizer, text, tokens, True)), (tokenizer.decode(tokens), decoded)):
        assert offsets == sorted(offsets, key=lambda offset: offset.start) and offsets[0].start == 0
        for token, (start, lacks_space) in zip(tokens, offsets, strict=True):
            own = tokenizer.token_text(token)[lacks_space:]
            assert whole.startswith(own, start) or "\ufffd" in own or token == tokenizer.pretrained.bos_token_id


def test_chat_templates_give_the_tokenizers_own_ids(tokenizer):
    for prompts in (True, False):
        expected = tokenizer.pretrained.apply_chat_template(MESSAGES, add_generation_prompt=prompts)["input_ids"]
        assert tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=prompts) == expected
    text = tokenizer.pretrained.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert tokenizer.encode(text) == tokenizer.apply_chat_template(MESSAGES)  # with no second BOS


def test_a_message_cannot_end_its_own_turn(tokenizer):
    end = tokenizer.pretrained.eos_token
    plain, spelled = (tokenizer.apply_chat_template([{"role": "user", "content": text}]) for text in ("a", f"a{end}"))
    eos = tokenizer.pretrained.eos_token_id
    assert spelled.count(eos) == plain.count(eos) and f"a{end}" in tokenizer.decode(spelled)


def test_bad_messages_are_refused_by_name(tokenizer):
    for messages in ([], "hello", [{"content": "a"}], [{"role": "user", "content": "\ud800"}]):
        with pytest.raises(InvalidRequestError, match=r"^messages "):
            tokenizer.apply_chat_template(messages)


def test_token_texts_keep_their_spaces(tokenizer):
    assert "".join(map(tokenizer.token_text, tokenizer.encode("a the  b", add_special_tokens=False))).strip() == (
        "a the  b"
    )


@pytest.fixture(scope="module")
def model(tokenizer, tmp_path_factory):
    """Random, so it generates broken bytes too. Its vocabulary is padded past the tokenizer's."""
    folder = tmp_path_factory.mktemp("text")
    tokenizer.pretrained.save_pretrained(folder)
    return save_tiny(folder, vocab_size=tokenizer.size + 20)


def test_a_stream_shows_no_part_of_a_stop_string(build, model):
    engine = build(model=model)
    sampled = {"top_k": 0, "seed": 3}
    (whole,) = engine.generate(["中文 🙂"], greedy(60, **sampled))
    text = whole.generated_text
    stop = text[len(text) // 2 :][:7]
    for keep_stop in (False, True):
        params = greedy(60, **sampled, stop_words=[stop, text[:3] + "\0\0"], detokenize_stop_sequence=keep_stop)
        stream = engine.get_stream_generator(add(engine, "中文 🙂", params))
        outputs = []
        while engine.has_unfinished_requests():
            engine.step_modern()
            outputs.append(next(stream))
        result = outputs[-1].result
        assert "".join(output.text for output in outputs) == result.generated_text
        assert (result.generated_text, result.finish_reason) == (cut_at_stop(text, [stop], keep_stop), "stop")
    assert (
        engine.generate(["中文 🙂"], greedy(60, **sampled, stop_words=[text[-3:] + "\0\0"]))[0].generated_text == text
    )


def test_stop_tokens_and_min_tokens_in_text(text_engine):
    (word,), eos = text_engine.tokenizer.encode(" red"), text_engine.tokenizer.pretrained.eos_token_id

    def text(token, **options):
        return text_engine.generate(["a"], greedy(9, logit_bias={token: 100}, **options))[0].generated_text

    assert text(eos, termination_id=None) == text(eos) == text(word, stop_token_ids=[word]) == ""
    assert text(eos, termination_id=None, detokenize_stop_sequence=True) == "<|im_end|>"
    assert text(word, stop_words=["ed"], min_tokens=3) == " red red r"


def test_bad_text_prompts_fail_alone(text_engine):
    *bad, good = text_engine.generate(["", "\ud800", "a " * 3000, "a" * 10**6, "\0"], greedy(1))
    assert [result.exception.field for result in bad] == ["prompt"] * 4 and good.error is None


def test_a_bad_word_that_the_model_lacks_is_harmless(build, tmp_path):
    sentencepiece().save_pretrained(tmp_path)
    engine = build(model=save_tiny(tmp_path, vocab_size=260))
    banned, plain = engine.generate([[5]] * 2, [greedy(3, bad_words=["the"]), greedy(3)])
    assert banned.generated_tokens == plain.generated_tokens != []
