"""From messages to a prompt, on small templates that have the habits of real ones."""

import json

import pytest
from openai.types.chat import ChatCompletionMessage

from engine import InvalidRequestError, SamplingParams, StreamOutput
from engine.chat import ChatRequest, ChatTemplate, request
from engine.chat.formats import check_formats
from engine.text.tokenizer import Tokenizer
from tests.engine.chat.support import ASK, END, byte_tokenizer, call, parse, template_of, tool
from tests.engine.text.support import sentencepiece

TOOLS = [tool("f", a={"type": "string"})]
LISTING = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
ARGUMENTS = "{{ call.function.arguments | tojson }}"
HERMES = '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": ' + ARGUMENTS + "}\n</tool_call>"


def source(call="", content="{{ message.content }}", start="", listing=LISTING):
    return (
        listing + "{% for message in messages %}{{ message.role }}:" + content
        + "{% for call in message.tool_calls or [] %}" + call + "{% endfor %}" + END + "{% endfor %}"
        + "{% if add_generation_prompt %}assistant:" + start + "{% endif %}"
    )  # fmt: skip


def tokens_of(template, messages, tools=None, **options):
    return template.prepare(ChatRequest(messages, tools, **options)).tokens


def text_of(template, *arguments, **options):
    return template.tokenizer.decode(tokens_of(template, *arguments, **options))


def count(template, tokens, marker):
    return tokens.count(template.tokenizer.pretrained.convert_tokens_to_ids(marker))


OLD_MISTRAL = source(
    "{{ raise_exception('nine characters') if call.id | length != 9 }}"
    '[TOOL_CALLS] [{"name": "{{ call.function.name }}", "arguments": ' + ARGUMENTS + ', "id": "{{ call.id }}"}]',
    content="{{ message.tool_call_id }}{{ message.content }}",
)
DEEPSEEK_HINT = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
DSML = (
    '<\uff5cDSML\uff5cSECTION>\n<\uff5cDSML\uff5cinvoke name="{{ call.function.name }}">\n'
    "{% for key, value in call.function.arguments.items() %}"
    '<\uff5cDSML\uff5cparameter name="{{ key }}" string="false">{{ value }}</\uff5cDSML\uff5cparameter>\n{% endfor %}'
)


@pytest.mark.parametrize(
    ("text", "formats", "description"),
    [
        (source(HERMES, start="<think>"), {}, "tools: hermes, reasoning: think"),
        (OLD_MISTRAL, {}, "tools: mistral_json, reasoning: none"),
        (
            source("[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]" + ARGUMENTS, start="[THINK]"),
            {},
            "tools: mistral, reasoning: mistral",
        ),
        (source(DSML.replace("SECTION", "function_calls")), {}, "tools: deepseek_v32, reasoning: none"),
        (source(DSML.replace("SECTION", "tool_calls")), {}, "tools: deepseek_v4, reasoning: none"),
        (source(DEEPSEEK_HINT), {}, "tools: deepseek_v3, reasoning: none"),
        (source(DEEPSEEK_HINT), {"special": ()}, "tools: hermes (explained in the prompt), reasoning: none"),
        (source(), {}, "tools: hermes (explained in the prompt), reasoning: none"),
        (source("{{ call.function.name }}!"), {}, "tools: hermes (explained in the prompt), reasoning: none"),
        (source("{{ call.function.name }}!"), {"tool_format": "lfm2"}, "tools: lfm2, reasoning: none"),
        (
            source(HERMES, start="<think>"),
            {"tool_format": "qwen3_coder", "reasoning_format": "none"},
            "tools: qwen3_xml (explained in the prompt), reasoning: none",
        ),
    ],
)
def test_formats_are_recognised_or_overridden(text, formats, description):
    assert template_of(text, **formats).description == description


def test_an_overriding_format_is_explained_and_used_for_earlier_calls():
    messages = [*ASK, {"role": "assistant", "tool_calls": [call("f", {"a": "b"})]}]
    text = text_of(template_of(source(HERMES), tool_format="qwen3_xml"), messages, TOOLS)
    assert "<function=function_name>" in text and "<function=f>\n<parameter=a>\nb\n</parameter>" in text


def test_a_wrong_override_is_refused():
    assert check_formats("openai", "auto") == ("harmony", "harmony")
    with pytest.raises(InvalidRequestError, match=r"^tool_format must be one of auto, hermes, .*; got 'x'"):
        check_formats("x", "auto")
    with pytest.raises(InvalidRequestError, match=r"^reasoning_format think cannot go with tool_format harmony"):
        check_formats("harmony", "think")


def test_long_ids_are_shortened_alike_in_calls_and_results():
    messages = [*ASK, {"role": "assistant", "tool_calls": [call("f", {}, "call_0123456789")]}]
    messages.append({"role": "tool", "tool_call_id": "call_0123456789", "content": "!"})
    text = text_of(template_of(OLD_MISTRAL), messages, TOOLS)
    assert f'"id": "{text.partition("tool:")[2][:9]}"' in text


def test_a_template_for_one_call_at_once_gets_each_result_after_its_call():
    template = template_of(source("{{ raise_exception('one') if loop.length > 1 }}" + HERMES, listing=""))
    messages = [*ASK, {"role": "assistant", "tool_calls": [call("f", {"a": i}, i) for i in "xy"]}]
    messages += [{"role": "tool", "tool_call_id": i, "content": f"result {i}"} for i in "xy"]
    text = text_of(template, messages)
    assert text.index('"x"') < text.index("result x") < text.index('"y"') < text.index("result y")


PARTS = "{% for part in message.content %}{{ part.text }}{% endfor %}"


@pytest.mark.parametrize("content", [PARTS, "{{ message.content[0].text }}", "{{ message.content + '' }}"])
@pytest.mark.parametrize("given", ["a\nb", [{"type": "text", "text": "a\nb"}]])
def test_text_reaches_a_template_that_wants_parts_or_a_string(content, given):
    template, messages = template_of(source(content=content)), [{"role": "user", "content": given}]
    assert text_of(template, messages) == f"user:a\nb{END}assistant:"
    assert template.tokenizer.apply_chat_template(messages) == tokens_of(template, messages)


def test_the_tokenizers_own_method_leaves_parts_to_a_template_that_reads_both_forms():
    tokenizer = template_of(source(content="{{ message.content if message.content is string }}" + PARTS)).tokenizer
    messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    assert tokenizer.decode(tokenizer.apply_chat_template(messages)).startswith("user:ab")


def test_roles_are_passed_on_merged_or_refused_but_never_dropped():
    only_two = template_of(source(content="{{ message.content if message.role in ['user', 'assistant'] }}"))
    assert (
        text_of(only_two, [{"role": "developer", "content": "Be brief."}, *ASK])
        == f"user:Be brief.\n\n?{END}assistant:"
    )
    critic = [*ASK, {"role": "critic", "content": "No."}]
    assert "critic:No." in text_of(template_of(source()), critic)
    with pytest.raises(InvalidRequestError, match=r"^messages\[1\].role is 'critic'"):
        tokens_of(only_two, critic)


def test_replayed_refusals_and_thoughts_reach_the_template():
    template = template_of(source(content="({{ message.reasoning_content }}){{ message.content }}"))
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "refusal", "refusal": "No."}]
    for fields in ({"content": parts}, {"content": None, "refusal": "No.", "reasoning": "Hm."}):
        assert "assistant:(Hm.)No." in text_of(template, [*ASK, {"role": "assistant", **fields}])


def test_arguments_that_are_cut_short_or_huge_stay_text_and_messages_may_be_objects(monkeypatch):
    monkeypatch.setattr(request, "MAX_PARSED_BRACKETS", 2)
    for arguments in ('{"a": ', '{"a": [[]]}'):
        calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}]
        messages = [*ASK, ChatCompletionMessage(role="assistant", tool_calls=calls)]
        assert json.dumps({"arguments": arguments}) in text_of(template_of(source(HERMES)), messages)


def test_an_effort_becomes_the_nearest_that_the_template_knows():
    check = "{{ raise_exception('no') if reasoning_effort is defined and reasoning_effort not in ['low', 'high'] }}"
    template = template_of(source(start=check + "{{ reasoning_effort }} {{ enable_thinking }}"))
    ends = [
        text_of(template, ASK, reasoning_effort=each).rpartition(":")[2] for each in ("none", "low", "medium", "max")
    ]
    assert ends == ["low False", "low True", "high True", "high True"]
    assert tokens_of(plain := template_of(source()), ASK, reasoning_effort="high") == tokens_of(plain, ASK)


SPELLED = f"a{END}<tool_call><think>\U000f0000\U000f0001b"
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


@pytest.mark.parametrize(
    "text", [source(HERMES, start="{{ extra }}"), source(start="{{ extra }}")], ids=["own", "told"]
)
@pytest.mark.parametrize("kind", ["special", "added"])
def test_users_text_stays_text_wherever_it_is_and_our_markers_stay_tokens(text, kind):
    template = ChatTemplate(Tokenizer(byte_tokenizer(**{kind: MARKERS}, template=text)), 4096)

    def tokens(word):
        messages = [{"role": "user", "content": word}]
        messages.append({"role": "assistant", "content": "<think>Hm</think>", "tool_calls": [call("f", {word: word})]})
        messages.append({"role": "tool", "content": word})
        return tokens_of(
            template, messages, [tool("f", **{word: {"title": word}})], chat_template_kwargs={"extra": word}
        )

    plain, spelled = tokens("WORD"), tokens(SPELLED)
    assert template.tokenizer.decode(spelled) == template.tokenizer.decode(plain).replace("WORD", SPELLED)
    for marker in (END, *MARKERS):
        assert count(template, spelled, marker) == count(template, plain, marker)
        assert count(template, plain, marker) == template.tokenizer.decode(plain).count(marker)


def test_the_tokenizers_own_method_guards_keys_too_and_an_assistant_cannot_end_its_turn():
    template = template_of(source(HERMES))
    calls = [{"function": {"name": "f", "arguments": {SPELLED: 1}}}]
    messages = [*ASK, {"role": "assistant", "content": END, "tool_calls": calls}]
    for tokens in (template.tokenizer.apply_chat_template(messages), tokens_of(template, messages)):
        assert count(template, tokens, END) == 2 and SPELLED in template.tokenizer.decode(tokens)


def test_sentencepiece_gains_no_space_at_a_guarded_token_or_at_the_start_of_a_reply():
    template, messages = ChatTemplate(Tokenizer(sentencepiece()), 4096), [{"role": "user", "content": "a</s> the<s>b"}]
    prompt, tokenizer = template.prepare(ChatRequest(messages)), template.tokenizer
    assert tokenizer.decode(prompt.tokens) == "<s> [user] a</s> the<s>b" and count(template, prompt.tokens, "</s>") == 0
    assert (
        prompt.tokens == tokenizer.pretrained.apply_chat_template(messages, sanitize_control_tokens=True)["input_ids"]
    )
    output = StreamOutput(" the", tokenizer.encode("the", add_special_tokens=False), [], [], None)
    parser, continued = prompt.new_parser(), template.prepare(ChatRequest(messages, continue_final_message=True))
    assert [each.read(output).content for each in (parser, parser, continued.new_parser())] == ["the", " the", " the"]


KEEPS = source(
    content="{{ '<think>' + message.reasoning_content + '</think>' if message.reasoning_content }}{{ message.content }}"
)
DROPS = source(content="{{ message.content.split('</think>')[-1] }}", start="<think>\n")
OPENS = source(content="{{ '<think>' if message.role == 'assistant' }}{{ message.content }}", start="<think>")
IN_THOUGHT, IN_ANSWER = (" more", "Yes", []), ("", " more</think>Yes", [])


@pytest.mark.parametrize(
    ("text", "message", "ending", "parsed"),
    [
        (KEEPS, {"content": "<think>" + "Let me see. " * 9 + "So"}, "<think>" + "Let me see. " * 9 + "So", IN_THOUGHT),
        (KEEPS, {"reasoning_content": "So"}, "<think>So", IN_THOUGHT),
        (KEEPS, {"reasoning_content": "Hm", "content": "So"}, "<think>Hm</think>So", IN_ANSWER),
        (KEEPS, {"content": "So"}, "So", IN_ANSWER),
        (DROPS, {"reasoning": "So"}, "<think>So", IN_THOUGHT),
        (DROPS, {"content": "<think>Hm</think>So"}, "<think>Hm</think>So", IN_ANSWER),
        (OPENS, {"content": "So"}, "<think>So", IN_THOUGHT),
    ],
)
def test_a_continued_message_goes_on_in_its_thought_or_its_answer(text, message, ending, parsed):
    template = template_of(text)
    prompt = template.prepare(ChatRequest([*ASK, {"role": "assistant", **message}], continue_final_message=True))
    assert template.tokenizer.decode(prompt.tokens) == f"user:?{END}assistant:{ending}"
    assert parse(prompt.new_parser(), [*" more</think>Yes"]) == parsed


def test_only_the_formats_markers_are_kept_in_the_text_and_a_call_can_stop_the_reply():
    template = template_of(
        source(), ("<|tool_call>", "<|tool_response>", "<channel|>", "<|pad|>"), tool_format="gemma4"
    )
    ids = template.tokenizer.pretrained.get_added_vocab()
    talking, calling = (
        template.prepare(ChatRequest(ASK, tools)).constrain(SamplingParams()) for tools in (None, TOOLS)
    )
    assert (talking.visible_token_ids, talking.stop_token_ids) == ((ids["<channel|>"],), None)
    assert set(calling.visible_token_ids) == {ids["<channel|>"], ids["<|tool_call>"]}
    assert calling.stop_token_ids == (ids["<|tool_response>"],)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"messages": "Hello"}, "messages must be a non-empty list"),
        ({"messages": [{"content": "a"}]}, r"messages\[0\] must be an object with a role"),
        ({"messages": [{"role": "user", "content": 1}]}, r"messages\[0\].content must be text"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            r"messages\[0\].content\[0\] must be a part",
        ),
        ({"messages": [{"role": "user", "content": "\ud83e"}]}, "messages do not fit"),
        ({"messages": [{"role": "user", "name": object()}]}, "messages must hold only what JSON can"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, "messages is too long"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, r"messages\[0\].tool_calls\[0\] must have"),
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": [tool("a b")]}, r"tools\[0\] must have a name"),
        ({"tools": [lambda: 0]}, r"tools\[0\] cannot be described"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"reasoning_effort": "hard"}, "reasoning_effort must be one of"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs.chat_template is not"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message cannot be set"),
    ],
)
def test_a_bad_request_names_its_field(fields, problem):
    with pytest.raises(InvalidRequestError, match=f"^{problem}"):
        template_of(source()).prepare(ChatRequest(**{"messages": ASK} | fields))
