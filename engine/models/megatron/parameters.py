"""A model's parameters under one name each, however Megatron stacked or keyed its layers and experts."""

import re

from engine.errors import ModelLoadError
from engine.models.megatron.settings import Settings
from engine.models.megatron.torch_dist import Index, StoredTensor

EMBEDDING = "embedding.word_embeddings.weight"

_WRAPPERS = re.compile(r"^(module\.|model\.)+")
# Transformer Engine keeps a norm inside the linear layer that follows it.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


class Parameters:
    """Each is taken once, so that those left over show a feature that the settings did not."""

    def __init__(self, index: Index, settings: Settings) -> None:
        self._source = index.source
        self._tensors: dict[str, StoredTensor] = {}
        for key in sorted(index.keys):
            name = _WRAPPERS.sub("", key)
            if ".adapter." in name:
                raise ModelLoadError(f"{self._source} has the adapter tensor {key}; merge it into its base model first")
            if name.startswith("mtp."):  # predicts further tokens, and leaves the next one as it is
                continue
            for fused, plain in _FUSED_NORMS.items():
                name = name.replace(fused, plain)
            self._tensors[name] = index.tensor(key)
        self._unstack("decoder.layers.", "num_layers", settings.num_layers)
        self._unstack(".mlp.experts.experts.", "num_moe_experts", settings.num_moe_experts)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def peek(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise ModelLoadError(f"{self._source} lacks the tensor {name}, which the model's settings call for")
        return self._tensors[name]

    def take(self, name: str, *shape: int) -> StoredTensor:
        if (stored := self.peek(name).shape) != shape:
            raise ModelLoadError(f"{name} in {self._source} has shape {stored}, but the settings imply {shape}")
        return self._tensors.pop(name)

    def require_all_taken(self) -> None:
        if self._tensors:
            raise ModelLoadError(
                f"{self._source} has the tensor {min(self._tensors)}, for which the model's settings have no place"
            )

    def _unstack(self, container: str, setting: str, count: int) -> None:
        for name in list(self._tensors):
            before, found, after = name.partition(container)
            if not found or after[:1].isdigit():
                continue
            stacked = self._tensors.pop(name)
            if stacked.shape[:1] != (count,):
                raise ModelLoadError(f"{name} in {self._source} has shape {stacked.shape}, but {setting} is {count}")
            self._tensors |= {f"{before}{found}{number}.{after}": part for number, part in enumerate(stacked.unbind())}
