"""Asks llguidance what a grammar allows, byte by byte."""

import random

from llguidance import LLMatcher, LLTokenizer

BYTES = LLTokenizer("byte")
_CLOSERS = set(b'"]},<\n)')


def matcher_of(grammar, vocabulary=BYTES):
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(grammar, text):
    matcher = matcher_of(grammar)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def draws(grammar, count, vocabulary=BYTES, max_tokens=600):
    """The tokens of random texts that the grammar allows. It must never reach a dead end."""
    start, rng = matcher_of(grammar, vocabulary), random.Random(0)
    texts = [vocabulary.decode_bytes([token]) for token in range(vocabulary.vocab_size)]
    # Text would hardly ever end by chance.
    weights = [
        30 if vocabulary.is_special_token(token) or text[0] in _CLOSERS else 1 for token, text in enumerate(texts)
    ]
    for _ in range(count):
        matcher, tokens = start.deep_copy(), []
        while len(tokens) < max_tokens:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error(), (matcher.get_error(), vocabulary.decode_str(tokens))
            (token,) = rng.choices(allowed, [weights[token] for token in allowed])
            if token == vocabulary.eos_token:
                yield tokens
                break
            matcher.consume_token(token)
            tokens.append(token)
