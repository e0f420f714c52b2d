"""Any other encoder or decoder, through its transformers model. Texts of nearly the same length run together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from engine.backends.torch.device import Device
from engine.config import EngineConfig
from engine.errors import ModelLoadError
from engine.models.files import reading
from engine.models.huggingface import FolderReader
from engine.pooling.encoders.padding import similar_lengths
from engine.pooling.tokens import Tokens

PADDING = 0.1


class TransformersEncoder:
    """With `has_classifier`, a sequence's states are a single row: its logits."""

    name = "transformers"

    def __init__(self, reader: FolderReader, device: Device, options: EngineConfig, has_classifier: bool) -> None:
        self._device, self._has_classifier = device, has_classifier
        with device.in_use(), reading(reader.folder):
            self._model = _load(reader, device, options, has_classifier)
        self.description = f"transformers ({device.where}, {str(self._model.dtype).removeprefix('torch.')})"
        self._padding_id = getattr(self._model.config.get_text_config(), "pad_token_id", None)

    @torch.inference_mode()
    def encode(self, batch: Sequence[Tokens]) -> list[np.ndarray]:
        groups = similar_lengths([len(each.ids) for each in batch], PADDING)
        if self._has_classifier and self._padding_id is None:  # by which a decoder finds each text's end
            groups = [[index] for index in range(len(batch))]
        states: dict[int, np.ndarray] = {}
        with self._device.in_use():
            for group in groups:
                states.update(zip(group, self._run([batch[index] for index in group]), strict=True))
        return [states[index] for index in range(len(batch))]

    def _run(self, group: list[Tokens]) -> list[np.ndarray]:
        def padded(rows: list[list[int]], value: int) -> torch.Tensor:
            return torch.tensor([row + [value] * (len(rows[0]) - len(row)) for row in rows], device=self._device.where)

        inputs = {
            "input_ids": padded([each.ids for each in group], self._padding_id or 0),
            "attention_mask": padded([[1] * len(each.ids) for each in group], 0),
        }
        if any(any(each.types) for each in group):
            inputs["token_type_ids"] = padded([each.types for each in group], 0)
        out = self._model(**inputs)
        states = (out.logits[:, None] if self._has_classifier else out[0]).float().cpu().numpy()
        return [rows[: len(each.ids)] for rows, each in zip(states, group, strict=True)]


def _load(reader: FolderReader, device: Device, options: EngineConfig, has_classifier: bool) -> Any:
    config = reader.config
    loader: Any = transformers.AutoModel
    if has_classifier:
        loader = transformers.AutoModelForSequenceClassification
    elif config.model_type in ("t5", "mt5", "umt5"):
        loader = transformers.AutoModelForTextEncoding
    elif config.is_encoder_decoder:
        raise ModelLoadError(f"{config.model_type} is an encoder-decoder model; of those, only T5's encoder can embed")
    config.get_text_config().use_cache = False
    model, report = loader.from_pretrained(
        reader.folder,
        config=config,
        # Most CPUs have no 16-bit arithmetic, and torch is many times slower without it.
        dtype="float32" if options.dtype == "auto" and not device.is_gpu else options.dtype,
        trust_remote_code=options.trust_remote_code,
        output_loading_info=True,
    )
    # transformers fills them with noise. Only a classifier reads the pooler.
    if missing := [name for name in report["missing_keys"] if has_classifier or not name.startswith("pooler.")]:
        raise ModelLoadError(f"the checkpoint lacks the tensor {min(missing)}")
    for parameter in model.parameters():  # a copy, as they may be mapped from a file, which can change
        parameter.data = parameter.data.to(device.where, copy=True)
    return model.to(device.where).eval()
