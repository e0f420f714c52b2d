"""A GGUF file's tokenizer gives the ids of the tokenizer that it was written from."""

import io
import json
import random

import pytest
import sentencepiece
import torch
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from engine import DynamicInferenceEngine, ModelLoadError, SamplingParams
from engine.config import EngineConfig
from engine.models.checkpoint import Checkpoint
from engine.models.files import find_folder
from engine.text.lazy_tokenizer import as_transformers
from tests.engine.models.gguf.support import Type, as_gguf, write

PIECES = ["the", " engine", "Triton's", " I'LL", "  ", " ", "\n", "\t", "12345", "é", "你好", "🦊", "):", "/", "aB"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@pytest.fixture(scope="module")
def open_with(tiny_ids_model, tmp_path_factory):
    metadata, tensors = as_gguf(tiny_ids_model)

    def opened(tokens, others=None, **settings):
        own = {f"tokenizer.ggml.{name}": value for name, value in (settings | {"tokens": tokens}).items()}
        table = {"token_embd.weight": torch.zeros(len(tokens), 1)}
        path = tmp_path_factory.mktemp("gguf") / "model.gguf"
        return Checkpoint(write(path, metadata | own | (others or {}), tensors | table))

    return opened


@pytest.fixture(scope="module")
def smol(smollm):
    """transformers' tokenizer, and the same as a GGUF file has it."""
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    ids, added = range(len(tokenizer)), tokenizer.added_tokens_decoder
    return tokenizer, {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokenizer.convert_ids_to_tokens(list(ids)),
        "token_type": [int(TokenType.CONTROL if index in added else TokenType.NORMAL) for index in ids],
        "merges": list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }


def test_a_real_model_chats_as_its_source_does(smollm, smol, tmp_path):
    metadata, tensors = as_gguf(smollm)
    metadata |= {f"tokenizer.ggml.{name}": value for name, value in smol[1].items()}
    metadata |= {"tokenizer.chat_template": smol[0].chat_template, "general.sampling.temp": 0.7}
    path = write(tmp_path / "model.gguf", metadata, tensors, Type.F16)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with DynamicInferenceEngine.from_pretrained(path, speculation="off", num_threads=1) as engine:
        prompt = engine.tokenizer.apply_chat_template(messages)
        assert prompt == smol[0].apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        (result,) = engine.generate([prompt], SamplingParams(top_k=1, num_tokens_to_generate=20))
        assert (result.generated_text, result.finish_reason) == ("The capital of France is Paris.", "stop")
        assert engine.generation_config["temperature"] == 0.7


def test_a_byte_level_tokenizer_gives_the_same_ids(smollm, smol, open_with):
    ours = open_with(**smol[1]).load_tokenizer()
    theirs = Tokenizer.from_file(str(find_folder(smollm) / "tokenizer.json"))  # transformers drops its rule for digits

    @given(TEXTS)
    def check(text):
        assert ours.encode(text + "<|im_end|>" + text) == theirs.encode(text + "<|im_end|>" + text).ids
        assert ours.backend_tokenizer.decode(ours.encode(text)) == text

    check()


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "aB|'|S|Ġ12345|/|Ċ"),
        ("smollm", "aB|'|S|Ġ|1|2|3|4|5|/|Ċ"),
        ("llama-bpe", "aB|'S|Ġ|123|45|/Ċ"),
        ("qwen2", "aB|'S|Ġ|1|2|3|4|5|/Ċ"),
        ("tekken", "a|B|'S|Ġ|1|2|3|4|5|/Ċ"),
        ("gpt-4o", "a|B'S|Ġ|123|45|/Ċ"),
    ],
)
def test_each_named_pre_tokenizer_cuts_its_own_words(open_with, pre, words):
    ours = open_with(["<s>", "a"], model="gpt2", pre=pre, bos_token_id=0).load_tokenizer()
    assert "|".join(word for word, _ in ours.backend_tokenizer.pre_tokenizer.pre_tokenize_str("aB'S 12345/\n")) == words
    assert ours.encode("a") == ([0, 1] if pre in ("llama-bpe", "tekken") else [1])


@pytest.mark.parametrize("adds_space", [True, False])
def test_a_sentencepiece_tokenizer_gives_the_same_ids(open_with, adds_space):
    generator, saved = random.Random(0), io.BytesIO()
    lines = ["".join(generator.choices([*PIECES[:6], *"aeinorst "], k=40)) for _ in range(200)]
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "add_dummy_prefix": adds_space}
    options |= {"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "allow_whitespace_only_pieces": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=saved, num_threads=1, minloglevel=2, **options
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())
    ids = list(range(len(theirs)))
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL]
    types += [TokenType.BYTE if theirs.is_byte(index) else TokenType.NORMAL for index in ids[3:]]
    settings = {"scores": theirs.get_score(ids), "token_type": list(map(int, types)), "add_space_prefix": adds_space}
    checkpoint = open_with(theirs.id_to_piece(ids), model="llama", bos_token_id=1, **settings)
    ours, loaded = checkpoint.load_tokenizer(), as_transformers(checkpoint.load_tokenizer())

    @given(TEXTS | st.sampled_from(lines))
    def check(text):
        assert ours.encode(text) == loaded.encode(text) == [1, *theirs.encode(text)]
        assert ours.backend_tokenizer.decode(ours.encode(text)) == text

    check()


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        (["<eos>", "<start_of_turn>", "<end_of_turn>"], (0, 2)),
        (["<|endoftext|>", "<|user|>", "<|end|>"], (0, 2)),
        (["<|return|>", "<|call|>", "<|end|>"], (0, 1)),
    ],
)
def test_a_text_also_ends_at_the_end_of_a_turn(open_with, tokens, ends):
    assert open_with(tokens, token_type=[int(TokenType.CONTROL)] * 3, eos_token_id=0).eos_ids(None) == ends


def test_a_template_for_tools_is_used_with_them(open_with):
    templates = {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b"}
    ours = open_with(["a", "b"], templates, model="gpt2", pre="gpt-2").load_tokenizer()
    messages, tools = [{"role": "user", "content": ""}], [{"type": "function"}]
    assert [ours.apply_chat_template(messages, tools=each, tokenize=False) for each in (None, tools)] == ["a", "b"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"model": "rwkv"}, "tokenizer 'rwkv'"), ({"model": "gpt2", "pre": "abacus"}, "pre-tokenizer 'abacus'")],
)
def test_an_unknown_tokenizer_is_refused_unless_another_is_given(open_with, tiny_model, settings, message):
    checkpoint = open_with(["a", "b"], **settings)
    with pytest.raises(ModelLoadError, match=f"{message}.*--tokenizer_id_path"):
        checkpoint.load_tokenizer()
    assert len(Checkpoint(checkpoint.name, EngineConfig(tokenizer=tiny_model)).load_tokenizer()) == 49152
