"""What we read without transformers equals what it reads."""

import copy
import json
import pickle
import shutil
import subprocess
import sys

import pytest
import tokenizers
from transformers import AutoConfig, AutoTokenizer, GPT2Tokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine import DynamicInferenceEngine
from engine.models.families import describe, unsupported_feature
from engine.models.files import find_folder
from engine.models.plain_config import plain_config
from engine.models.plain_tokenizer import plain_tokenizer
from engine.text.lazy_tokenizer import NAMED_TOKENS, as_transformers, class_name
from engine.text.offsets import offsets_in
from engine.text.tokenizer import Tokenizer
from tests.checkpoints import SMOLLM, TINY
from tests.engine.text.support import sentencepiece

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
LEAST = {name: value for name, value in TINY.items() if not name.endswith("token_id")}
LEAST |= {"hidden_act": "silu", "rms_norm_eps": 1e-5, "no_rope_layers": [1, 0]}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 1024}
TEXTS = ["", " the  a\n\nb.", "It'S 12345 cafe\u0301 中 🦜\r\n", "<s>a</s> the <|im_end|> <|endoftext|>b<think>"]
MESSAGES = [{"role": "user", "content": "the 12"}]
TEMPLATE = "{{ [bos_token, eos_token, unk_token, pad_token] }}\r\n{{ messages | tojson }}"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "stated",
    [
        {},
        {"head_dim": 32, "tie_word_embeddings": False, "eos_token_id": [3, 4], "sliding_window": 9, "rope_theta": 500},
        {"eos_token_id": None, "sliding_window": None, "rope_scaling": None, "tie_word_embeddings": True},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 7e4}, "rope_theta": 500},
        {"rope_scaling": LLAMA3, "rope_theta": 5e5, "head_dim": 128},
    ],
)
def test_a_plain_configuration_has_the_values_of_transformers(family, stated):
    theirs = AutoConfig.for_model(family, **copy.deepcopy(LEAST | stated))
    for settings in (LEAST | stated | {"model_type": family}, json.loads(theirs.to_json_string())):
        ours = plain_config(settings)
        assert describe(ours) == describe(theirs)
        assert unsupported_feature(ours) is unsupported_feature(theirs) is None
        for name in ("eos_token_id", "max_position_embeddings", "rope_parameters", "is_encoder_decoder"):
            assert getattr(ours, name, None) == getattr(theirs, name)


@pytest.mark.parametrize(("head_dim", "factor", "length"), [(64, 32.0, 8192), (128, 8.0, 8192), (16, 3.0, 100)])
def test_llama3_frequencies_have_the_bits_of_transformers(head_dim, factor, length):
    rope = LLAMA3 | {"factor": factor, "original_max_position_embeddings": length, "rope_theta": 5e5}
    config = AutoConfig.for_model("llama", head_dim=head_dim, rope_parameters=rope, max_position_embeddings=2**17)
    frequencies, scale = ROPE_INIT_FUNCTIONS["llama3"](config)
    ours = describe(config).layers[0].attention.rope
    assert (list(ours.frequencies), ours.scale) == (frequencies.tolist(), scale)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "gemma"},
        {"a_later_feature": 1},
        {"auto_map": {}},
        {"hidden_size": "64"},
        {"num_attention_heads": 0},
        {"architectures": [3]},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": LLAMA3 | {"factor": None}},
        {"model_type": "qwen2", "use_sliding_window": True},
        {"model_type": "mistral", "layer_types": ["full_attention"] * 2},
        {"model_type": "smollm3", "no_rope_layers": [1]},
    ],
)
def test_any_other_configuration_is_left_to_transformers(change):
    assert plain_config(LEAST | {"model_type": "llama"} | change) is None


@pytest.fixture(scope="module")
def vocabularies():
    """SmolLM2's, whose stages differ from those of every class; and one in Llama 2's older form."""
    whole = json.loads((find_folder(SMOLLM) / "tokenizer.json").read_bytes())
    model = whole["model"]
    model["vocab"] = {token: index for token, index in model["vocab"].items() if index < 1000}
    model["merges"] = [pair for pair in model["merges"][:700] if "".join(pair).replace(" ", "") in model["vocab"]]
    byte_level = tokenizers.Tokenizer.from_str(json.dumps(whole))
    byte_level.add_tokens(["<think>"])
    return {"bytes": byte_level, "pieces": sentencepiece().backend_tokenizer}


def write(folder, backend, **settings):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def behaviour(pretrained):
    tokenizer = Tokenizer(pretrained)
    encoded = {
        (text, adds): tokenizer.encode(text, add_special_tokens=adds) for text in TEXTS for adds in (True, False)
    }
    return {
        "ids": encoded,
        "text": [(tokenizer.decode(ids), tokenizer.token_names(ids)) for ids in encoded.values()],
        "offsets": [offsets_in(tokenizer, text, ids, adds) for (text, adds), ids in encoded.items() if text],
        "chat": tokenizer.apply_chat_template([*MESSAGES, {"role": "user", "content": TEXTS[-1]}]),
        "named": [getattr(pretrained, name + end) for name in NAMED_TOKENS for end in ("", "_id")],
        "added": (pretrained.added_tokens_decoder, pretrained.get_added_vocab(), tokenizer.special_ids),
        "size": (tokenizer.size, len(pretrained)),
        "class": (class_name(pretrained), pretrained.chat_template),
    }


def assert_equal_to_transformers(folder, family):
    ours = plain_tokenizer(folder, family)
    expected = behaviour(AutoTokenizer.from_pretrained(folder, config=AutoConfig.for_model(family)))
    assert behaviour(ours) == expected
    assert ours._loaded is None
    assert behaviour(as_transformers(ours)) == expected


def test_a_real_tokenizer_equals_that_of_transformers(smollm):
    assert_equal_to_transformers(find_folder(smollm), "llama")


@pytest.mark.parametrize(
    ("family", "vocabulary", "named", "settings"),
    [
        ("llama", "bytes", "GPT2TokenizerFast", {"add_prefix_space": True, "add_bos_token": True}),
        ("llama", "bytes", "PreTrainedTokenizerFast", {"eos_token": "<|im_end|>", "extra_special_tokens": {}}),
        ("smollm3", "bytes", "TokenizersBackend", {"bos_token": None, "extra_special_tokens": ["<|im_end|>"]}),
        ("qwen2", "bytes", "Qwen2Tokenizer", {"unk_token": None, "additional_special_tokens": ["<|im_start|>"]}),
        ("qwen3", "bytes", "Qwen2Tokenizer", {"add_prefix_space": True}),
        ("llama", "bytes", "Qwen2Tokenizer", {}),
        ("llama", "pieces", "LlamaTokenizer", {"add_bos_token": False, "add_eos_token": True}),
        ("llama", "pieces", "LlamaTokenizerFast", {"legacy": True, "add_prefix_space": None}),
        ("llama", "pieces", "LlamaTokenizer", {"add_prefix_space": False}),
        ("mistral", "pieces", "LlamaTokenizer", {"bos_token": "<s>", "legacy": False}),
    ],
)
def test_each_class_equals_that_of_transformers(tmp_path, vocabularies, family, vocabulary, named, settings):
    write(tmp_path, vocabularies[vocabulary], tokenizer_class=named, chat_template="replaced", **settings)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    assert_equal_to_transformers(tmp_path, family)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "CodeLlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizer", "bos_token": None, "eos_token": None, "unk_token": None},
        {"pad_token": "<new>"},
        {"eos_token": "<think>"},
        {"eos_token": {"__type": "AddedToken", "content": "<|im_end|>"}},
        {"image_token": "<|im_end|>"},
        {"split_special_tokens": True},
        {"added_tokens_decoder": {}},
        {"chat_template": [{"name": "default", "template": ""}]},
    ],
)
def test_any_other_tokenizer_is_left_to_transformers(tmp_path, vocabularies, settings):
    write(tmp_path, vocabularies["bytes"], **{"tokenizer_class": "GPT2Tokenizer"} | settings)
    assert plain_tokenizer(tmp_path, "llama") is None


def test_a_caller_gets_the_tokenizer_of_transformers_though_its_files_are_gone(tiny_model, tmp_path):
    with DynamicInferenceEngine.from_pretrained(folder := shutil.copytree(tiny_model, tmp_path / "model")) as engine:
        shutil.rmtree(folder)
        pretrained, ids = engine.tokenizer.pretrained, engine.tokenizer.encode("Good day")
        assert pretrained("Good day", return_tensors="pt").input_ids.tolist() == [ids]
        assert type(copy.deepcopy(pretrained)) is type(pickle.loads(pickle.dumps(pretrained))) is GPT2Tokenizer
        assert isinstance(pretrained, GPT2Tokenizer)
        pretrained.chat_template = "Good day"
        assert engine.tokenizer.apply_chat_template(MESSAGES) == ids


def test_generating_imports_no_transformers_and_chatting_none_of_its_models(tiny_model):
    program = """
import gc, sys
from engine import DynamicInferenceEngine, SamplingParams
assert gc.isenabled()
with DynamicInferenceEngine.from_pretrained(sys.argv[1]) as engine:
    params = SamplingParams(num_tokens_to_generate=2, stop_words=["never"], top_n_logprobs=2, return_log_probs=True)
    assert engine.generate(["Hello"], params)[0].generated_text
    assert sys.modules.keys().isdisjoint(["transformers", "huggingface_hub"])
    assert engine.chat([{"role": "user", "content": "<|im_end|>"}], params, chat_template_kwargs={"a": 1}).content
    assert "transformers.configuration_utils" not in sys.modules and engine.tokenizer.pretrained._loaded is None
"""
    subprocess.run([sys.executable, "-c", program, tiny_model], check=True, timeout=120)
