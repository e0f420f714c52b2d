"""Reads a transformers configuration, and refuses one that is not a causal language model's."""

import json
import tempfile
from pathlib import Path
from typing import Any

from engine.errors import ModelLoadError
from engine.models.files import reading
from engine.models.rope_scaling import global_ropes, scaled_length, states_scaled_length

UNSTATED_SEQ_LEN = 8192  # the default for a model with no limit of its own, such as BLOOM or Mamba
_LENGTH_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length")
_GENERATING_CLASSES = ("CausalLM", "LMHeadModel", "ForConditionalGeneration")


def read_config(folder: Path, settings: dict[str, Any], trust_remote_code: bool) -> Any:
    """`settings` are those in the folder's `config.json`."""
    import transformers  # seconds to import, so not before it is needed

    path = folder / "config.json"
    # transformers reads only plain UTF-8, which is not how every editor saves the file.
    with reading(path), tempfile.NamedTemporaryFile(suffix=".json", buffering=0) as plain:
        plain.write(json.dumps(settings).encode())
        own_code, classes = settings.get("auto_map") or {}, settings.get("architectures") or ()
        is_known = settings.get("model_type") in transformers.CONFIG_MAPPING
        # A built-in class of the same name has taken over from the code. One of another name has not.
        if own_code and not trust_remote_code and not (is_known and all(hasattr(transformers, c) for c in classes)):
            raise ModelLoadError(
                f"{folder} needs to run its own Python code; read that, then allow it with trust_remote_code"
            )
        source = folder if trust_remote_code and "AutoConfig" in own_code else plain.name
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    config.name_or_path = settings.get("_name_or_path", "")
    return config


def names_own_code(auto_map: dict[str, Any] | None) -> bool:
    """Whether that setting of a `config.json` points to a model class in its folder."""
    return "AutoModelForCausalLM" in (auto_map or ())


def require_causal(name: str, config: Any, has_own_code: bool) -> None:
    classes = config.architectures or ()
    if config.is_encoder_decoder:
        problem = f"{config.model_type} is an encoder-decoder model"
    elif not getattr(config, "is_causal", True):
        problem = "its attention is bidirectional"
    elif classes and not has_own_code and not any(name.endswith(_GENERATING_CLASSES) for name in classes):
        problem = f"it was saved from {classes[0]}"
    else:
        return
    raise ModelLoadError(f"{name} is not a causal language model, the only kind that can be served: {problem}")


def long_rope_start(config: Any) -> int | None:
    """The length past which a LongRoPE model changes its frequencies, for every position."""
    ropes = (rope for rope in global_ropes(config) if rope.get("rope_type") == "longrope")
    return min((rope["original_max_position_embeddings"] for rope in ropes), default=None)


def sequence_limit(config: Any, wanted: int | None) -> int:
    stated = next((value for name in _LENGTH_SETTINGS if (value := getattr(config, name, None) or 0) > 0), None)
    with reading("the model's RoPE scaling"):
        limit = stated and scaled_length(config, stated)
        default = stated if stated and states_scaled_length(config) else limit
    if wanted and limit and wanted > limit:
        raise ValueError(f"max_seq_len is {wanted}, but this model's limit is {limit}")
    return wanted or long_rope_start(config) or default or UNSTATED_SEQ_LEN
