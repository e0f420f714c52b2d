"""The models: their folders, sizes and the token ids that prompts are drawn from."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.peers import peers_folder

HUB_MODELS = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
}
MODELS = ("135m", "360m", "1b")  # those of our own decoder, which run by default
ALL_MODELS = (*MODELS, "gpt2")


@dataclass(frozen=True)
class ModelShape:
    """A Llama decoder whose output head is its embedding table."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int

    @classmethod
    def of(cls, folder: Path) -> "ModelShape":
        config = json.loads((folder / "config.json").read_text())
        if config["model_type"] == "gpt2":  # its two MLP matrices of 4 * hidden weigh as much as three of 8/3 * hidden
            hidden, heads = config["n_embd"], config["n_head"]
            return cls(config["n_layer"], hidden, 8 * hidden // 3, heads, heads, config["vocab_size"])
        return cls(
            layers=config["num_hidden_layers"],
            hidden=config["hidden_size"],
            intermediate=config["intermediate_size"],
            heads=config["num_attention_heads"],
            kv_heads=config["num_key_value_heads"],
            vocabulary=config["vocab_size"],
        )

    @property
    def kv_width(self) -> int:
        return self.hidden // self.heads * self.kv_heads

    @property
    def body_weights(self) -> int:
        return self.layers * self.hidden * (2 * self.hidden + 2 * self.kv_width + 3 * self.intermediate)

    @property
    def head_weights(self) -> int:
        return self.vocabulary * self.hidden

    def weight_bytes(self, bits: int) -> int:
        return (self.body_weights + self.head_weights) * bits // 8


LLAMA_1B = ModelShape(layers=16, hidden=2048, intermediate=8192, heads=32, kv_heads=8, vocabulary=128256)


def model_folder(model: str) -> Path:
    """The checkpoint of one of ALL_MODELS, downloaded or generated on first use."""
    if model in HUB_MODELS:
        patterns = ["config.json", "generation_config.json", "tokenizer*.json", "model*.safetensors"]
        return Path(snapshot_download(HUB_MODELS[model], allow_patterns=patterns))
    folder = peers_folder() / "models" / model / "checkpoint"
    if not folder.exists():
        # Imported here to keep torch out of the measuring process on every later run.
        from benchmarks.random_checkpoint import write_random_checkpoint

        unfinished = folder.with_suffix(".partial")
        write_random_checkpoint(LLAMA_1B, model_folder("135m"), unfinished)
        unfinished.rename(folder)
    return folder


def word_token_ids(folder: Path) -> list[int]:
    """Ids of tokens that are a space and a whole word.

    Any sequence of them survives decoding and encoding, so a server that takes only text sees exactly
    the prompts that the other engines get as ids.
    """
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return sorted(
        token_id
        for piece, token_id in tokenizer.get_vocab().items()
        if re.fullmatch("Ġ[A-Za-z]+", piece)
        and tokenizer.encode(" " + piece[1:], add_special_tokens=False).ids == [token_id]
    )
