import os
import signal

import pytest
from hypothesis import HealthCheck, settings

# Before torch loads. On tiny models its threads only spin, which on a busy machine costs ten times the work.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from tests.checkpoints import SMOLLM, save_tiny
from tests.encoders import save_encoder, save_modules
from tests.engine.support import save_long

# A shell's background job ignores Ctrl-C, and so would every process that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smollm():
    from engine.models.checkpoint import Checkpoint

    Checkpoint(SMOLLM)  # downloads it
    return SMOLLM


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, smollm):
    """A random Llama with SmolLM2's tokenizer and chat template."""
    folder = tmp_path_factory.mktemp("tiny")
    return save_tiny(folder, tokenizer=smollm, vocab_size=49152, tie_word_embeddings=True)


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    """A random BERT with MiniLM's tokenizer, mean pooling and normalization."""
    return save_modules(save_encoder(tmp_path_factory.mktemp("embedder")), prompts={"query": "find: "})


@pytest.fixture(scope="session")
def tiny_reranker(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("reranker"), classifier=True)


@pytest.fixture(scope="session")
def tiny_ids_model(tmp_path_factory):
    """A random Llama with 515 tokens and no tokenizer: the quickest to load and run."""
    return save_tiny(tmp_path_factory.mktemp("tiny_ids"))


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    return save_long(tmp_path_factory.mktemp("long"))
