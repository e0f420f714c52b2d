import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deploy.openai import strict_json
from deploy.openai.strict_json import read_json

texts = st.text() | st.text('[{"\\ ')
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=12,
)
SCRAPS = [b"[", b"]", b"{", b"}", b'"', b"\\", b",", b":", b" ", b"1", b"-", b"e", b".", b"null", b"NaN", b"Infinity"]
SCRAPS += [b'"a"', b"\\ud83e", b"\\udd80", b"\xff", b"\x00", "é".encode()]


def containers(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + sum(map(containers, value.values() if isinstance(value, dict) else value))


@given(values, st.booleans())
def test_any_json_is_read_up_to_the_limit_and_brackets_in_strings_do_not_count(value, in_ascii):
    text, count = json.dumps([value], ensure_ascii=in_ascii).encode(), containers([value])
    with mock.patch.object(strict_json, "MAX_CONTAINERS", count):
        assert read_json(text) == [value]
    with (
        mock.patch.object(strict_json, "MAX_CONTAINERS", count - 1),
        pytest.raises(ValueError, match=f"has {count} lists and objects"),
    ):
        read_json(text)


@settings(max_examples=500)
@given(st.lists(st.sampled_from(SCRAPS), max_size=6).map(b"".join), st.sampled_from([b"%b", b"[%b]", b'{"a": "%b"}']))
def test_it_takes_just_what_python_does_bar_nan_and_broken_unicode(scraps, frame):
    text = frame % scraps
    try:
        expected = json.loads(text.decode(), parse_constant=int)  # which refuses NaN and Infinity
        json.dumps(expected, ensure_ascii=False).encode()
    except ValueError:
        with pytest.raises(ValueError, match="cannot be read as JSON"):
            read_json(text)
    else:
        assert read_json(text) == expected
