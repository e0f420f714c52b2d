"""Makes our own copy of a checkpoint's transformers model, with the adapter merged."""

import copy
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from engine.backends.transformers.check import own_logits, require_agreement
from engine.backends.transformers.model import Model
from engine.config import EngineConfig
from engine.errors import ModelLoadError
from engine.models.adapter import Adapter
from engine.models.checkpoint import Checkpoint
from engine.models.configuration import long_rope_start
from engine.models.files import reading, trim_heap
from engine.models.gguf.stacking import for_transformers
from engine.models.huggingface import FolderReader, MemoryReader
from engine.models.reader import Tensors
from engine.models.rope_scaling import global_ropes


@dataclass
class _LazyTensor:
    """transformers reads a state dict's entry by slicing it, when it is that entry's turn."""

    tensors: Tensors
    name: str
    device: torch.device

    def __getitem__(self, index: Any) -> torch.Tensor:
        trim_heap()  # of the experts that were already joined
        # A copy, as the file or the caller's model can change.
        return self.tensors.read(self.name)[index].to(self.device, copy=True)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self.tensors.read(self.name), attribute)


def load_module(checkpoint: Checkpoint, device: torch.device, options: EngineConfig) -> Any:
    # Most CPUs have no 16-bit arithmetic, and torch is many times slower without it.
    dtype = "float32" if options.dtype == "auto" and device.type == "cpu" else options.dtype
    settings: dict[str, Any] = {"device_map": None if device.type == "cpu" else {"": device}, "dtype": dtype}
    settings |= {"output_loading_info": True, "ignore_mismatched_sizes": True}  # so that they can be named below
    settings["generation_config"] = transformers.GenerationConfig()  # the checkpoint's has been read already
    config, folder = _config(checkpoint, options), _folder_needed(checkpoint)
    tensors = for_transformers(checkpoint.unadapted_tensors, config.model_type)
    # Its threads would read far ahead of the joining of experts, which takes half as much memory again.
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
    with reading(checkpoint.name):
        loader = _model_class(checkpoint, folder)
        if folder is None:
            settings["state_dict"] = {name: _LazyTensor(tensors, name, device) for name in sorted(tensors.names)}
            if loader.config_class is type(checkpoint.text_config):  # the text part of a multimodal model
                config = config.get_text_config(decoder=True)
        else:
            settings["trust_remote_code"] = options.trust_remote_code
        module, report = loader.from_pretrained(folder, config=config, **settings)
        quantization = getattr(checkpoint.config, "quantization_config", None)
        if quantization is not None and not getattr(module, "is_quantized", False):  # transformers only warns
            method = dict(quantization).get("quant_method")
            raise ModelLoadError(f"transformers cannot apply the quantization {method!r}")
        _refuse_unused_scales(checkpoint, report["unexpected_keys"])
        if missing := report["missing_keys"]:  # transformers fills them with noise
            raise ModelLoadError(f"{checkpoint.name} lacks the tensor {min(missing)}")
        if mismatched := report["mismatched_keys"]:
            name, shape, expected = min(mismatched)
            raise ModelLoadError(f"{name} has shape {tuple(shape)}, but config.json implies {tuple(expected)}")
        if folder is not None and device.type == "cpu":  # they may still be mapped from a file, which can change
            for tensor in (*module.parameters(), *module.buffers()):
                tensor.data = tensor.data.clone()
    if checkpoint.adapter is not None:
        with reading(f"the adapter {checkpoint.adapter.folder}"):
            module = _merged(module, checkpoint.adapter, checkpoint.vocab_size)
    return module.requires_grad_(False)


def _refuse_unused_scales(checkpoint: Checkpoint, unused: Iterable[str]) -> None:
    """Without a quantization_config, transformers takes a quantized matrix's levels for its weights."""
    tensors = checkpoint.unadapted_tensors
    for name in sorted(unused):
        weight, is_scale, _ = name.rpartition("_scale")
        if is_scale and weight in tensors.names and tensors.read(weight).element_size() == 1:
            raise ModelLoadError(f"{weight} is quantized, but transformers would not apply {name}")


def _folder_needed(checkpoint: Checkpoint) -> Path | None:
    """Custom code and quantizers look at a folder's other files, and an old pickle can only be read whole."""
    if not isinstance(reader := checkpoint.reader, FolderReader):
        return None
    is_plain = not reader.has_own_code and getattr(reader.config, "quantization_config", None) is None
    if is_plain and ".safetensors" in reader.weights_file.suffixes:
        return None
    if checkpoint.unadapted_tensors is not reader.tensors:
        raise ModelLoadError(f"transformers reads {checkpoint.name} from its folder, so new weights must be a path")
    if stale := reader.tensors.stale:  # given a folder, transformers takes the last copy, whatever the index says
        raise ModelLoadError(f"{stale[min(stale)]} holds a second copy of {min(stale)}; save the model without it")
    return reader.folder


def _model_class(checkpoint: Checkpoint, folder: Path | None) -> Any:
    """The Auto classes cannot do without a folder."""
    if isinstance(checkpoint.reader, MemoryReader):
        return checkpoint.reader.model_class
    kind = type(checkpoint.config)
    if checkpoint.reader.has_own_code or kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM if folder else transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[kind]
    raise ModelLoadError(f"{checkpoint.name} is not a causal language model: its type is {kind.model_type}")


def _config(checkpoint: Checkpoint, options: EngineConfig) -> Any:
    config = copy.deepcopy(checkpoint.config)
    text = config.get_text_config(decoder=True)
    text.vocab_size = checkpoint.reader.config.get_text_config(decoder=True).vocab_size  # before an adapter's tokens
    # LongRoPE picks its frequencies by the longest sequence of the batch. One set must serve all, or answers
    # would depend on load, and cached keys would go stale.
    if (start := long_rope_start(text)) and (options.max_seq_len or 0) > start:
        for rope in global_ropes(text):
            rope |= {name: rope[name.replace("short", "long")] for name in rope if name.startswith("short_")}
    return config


def _merged(module: Any, adapter: Adapter, vocab_size: int) -> Any:
    import peft

    if vocab_size != (stated := module.config.get_text_config(decoder=True).vocab_size):
        module.resize_token_embeddings(vocab_size, mean_resizing=False)
        for table in (module.get_input_embeddings(), module.get_output_embeddings()):
            table.weight.data[stated:] = math.nan
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    settings = peft.LoraConfig.from_peft_type(**adapter.settings | {"inference_mode": True, "task_type": None})
    adapted = peft.PeftModel(module, settings)
    report = adapted.load_adapter(str(adapter.folder), "default", torch_device=str(module.device))
    # PEFT saves a resized module in `modules_to_save` a second time, under a name that it does not read.
    unexpected = [name for name in report.unexpected_keys if ".modules_to_save." not in name]
    if mismatched := [*report.missing_keys, *unexpected]:
        raise ModelLoadError(f"the adapter {adapter.folder} does not fit this model: see the tensor {mismatched[0]}")
    if vocab_size > stated:
        with torch.no_grad():
            rows = module.get_input_embeddings()(torch.arange(vocab_size, device=module.device))
            adapter.require_all_tokens("the embedding", rows)
            adapter.require_all_tokens("the head", module.get_output_embeddings()(rows[:1]).T)
    expected = own_logits(Model(module), vocab_size)
    is_wrapped = module.get_input_embeddings() is not embedding or module.get_output_embeddings() is not head
    if is_wrapped and head.weight is embedding.weight:  # merging into one must not change the other
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    merged = adapted.merge_and_unload()
    require_agreement(own_logits(Model(merged), vocab_size), expected, merged.dtype)
    return merged
