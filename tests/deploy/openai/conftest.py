import json

import pytest

from tests.checkpoints import save_tiny
from tests.deploy.openai.support import load, serving
from tests.engine.text.support import sentencepiece


@pytest.fixture(scope="module")
def api(tiny_model):
    with load(tiny_model, max_seq_len=512) as engine, serving(engine) as api:
        yield api


@pytest.fixture(scope="session")
def thinking_model(tmp_path_factory):
    """Random, with a SentencePiece tokenizer and sampling defaults. Its template opens a thought unless told not to."""
    folder, tokenizer = tmp_path_factory.mktemp("thinking"), sentencepiece()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]})
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}] "
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% if enable_thinking is not false %}<think>{% endif %}{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    save_tiny(folder, vocab_size=len(tokenizer))
    settings = {"eos_token_id": 2, "do_sample": True, "temperature": 0.5, "top_k": 20, "max_length": 9}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def thinking_api(thinking_model):
    with load(thinking_model, max_seq_len=256) as engine, serving(engine) as api:
        yield api
