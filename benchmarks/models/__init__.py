"""The models: their folders, and the token ids that prompts are drawn from."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download, resolve_revision
from tokenizers import Tokenizer

from benchmarks.models.shape import ModelShape
from benchmarks.peers import peers_folder

HUB_MODELS = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
}
HUB_FILES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
LLAMA_1B = ModelShape(layers=16, hidden=2048, intermediate=8192, heads=32, kv_heads=8, vocabulary=128256)
RANDOM_MODELS = {
    "1b": LLAMA_1B,
    "8b": ModelShape(layers=32, hidden=4096, intermediate=14336, heads=32, kv_heads=8, vocabulary=128256, tied=False),
    "gemma-1b": ModelShape(26, 1152, 6912, 4, 1, 262144, family="gemma3_text", head_size=256, window=512),
    "moe-1b": ModelShape(
        24, 1024, 512, 16, 8, 49152, family="qwen3_moe", head_size=64, experts=32, experts_per_token=8
    ),
    "tiny": ModelShape(layers=2, hidden=64, intermediate=128, heads=2, kv_heads=1, vocabulary=512, tied=False),
}
MODELS = ("135m", "360m", "1b")  # those that run on a CPU by default
KEPT_MODELS = (*MODELS, "gemma-1b", "moe-1b")  # for the peers on a CPU
CHAT_MODELS = ("135m", "360m")  # the others cannot answer a message


@contextmanager
def open_model(model: str, device: str) -> Iterator[Path]:
    """Random weights that no CPU peer needs are temporary, and have no tokenizer, so they need no network."""
    if model in HUB_MODELS or (model in KEPT_MODELS and device == "cpu"):
        yield model_folder(model)
        return
    from benchmarks.models.random_checkpoint import write_random_checkpoint

    with tempfile.TemporaryDirectory(prefix="tideloop-bench-") as folder:
        write_random_checkpoint(RANDOM_MODELS[model], Path(folder), device)
        yield Path(folder)


def model_folder(model: str) -> Path:
    """A checkpoint with a tokenizer, downloaded or generated on first use."""
    if model in HUB_MODELS:
        revision = resolve_revision(HUB_MODELS[model])
        paths = [hf_hub_download(HUB_MODELS[model], file, revision=revision) for file in HUB_FILES]
        return Path(paths[0]).parent
    folder = peers_folder() / "models" / model / "checkpoint"
    if not folder.exists():
        # Imported here to keep torch out of the measuring process on every later run.
        from benchmarks.models.random_checkpoint import write_random_checkpoint

        unfinished = folder.with_suffix(".partial")
        write_random_checkpoint(RANDOM_MODELS[model], unfinished, "cpu", template=model_folder("135m"))
        unfinished.rename(folder)
    return folder


def word_token_ids(folder: Path) -> list[int]:
    """Ids of tokens that are a space and a whole word, or every id of a model with no tokenizer.

    Any sequence of them survives decoding and encoding, so a server that takes only text sees exactly
    the prompts that the other engines get as ids.
    """
    if not (folder / "tokenizer.json").exists():
        return list(range(ModelShape.of(folder).vocabulary))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return sorted(
        token_id
        for piece, token_id in tokenizer.get_vocab().items()
        if re.fullmatch("Ġ[A-Za-z]+", piece)
        and tokenizer.encode(" " + piece[1:], add_special_tokens=False).ids == [token_id]
    )
