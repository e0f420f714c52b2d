"""An engine's settings, checked once."""

import os
from dataclasses import dataclass
from typing import Any

from engine.coerce import as_float, as_int

_CHOICES = {
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "backend": ("auto", "cpu", "cuda", "torch", "transformers"),
    "quantization": (None, "int8"),
}
_RANGES = {
    "max_batch_size": (1, 2**16),
    "max_seq_len": (2, 2**31 - 1),
    "kv_cache_bytes": (1, 2**48),
    "prefix_cache_bytes": (0, 2**48),
    "max_queued_requests": (1, 2**24),
    "max_step_tokens": (1, 2**16),
    "num_threads": (1, 1024),
    "data_parallel_size": (1, 1024),
    "tensor_parallel_size": (1, 64),
}


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The options of `from_pretrained`. `docs/engine.md` explains each."""

    device: Any = "auto"
    dtype: Any = "auto"
    backend: str = "auto"
    quantization: str | None = None
    max_batch_size: int = 64
    max_seq_len: int | None = None
    kv_cache_bytes: int | None = None
    prefix_cache_bytes: int | None = None
    gpu_memory_utilization: float = 0.9
    max_queued_requests: int = 16384
    max_step_tokens: int | None = None
    num_threads: int | None = None
    data_parallel_size: int = 1
    tensor_parallel_size: int = 1
    ray_address: str | None = None
    trust_remote_code: bool = False
    tokenizer: Any = None
    adapter: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not getattr(EngineConfig, name):
                object.__setattr__(self, name, as_int(name, value, low, high))
        if not isinstance(self.trust_remote_code, bool):  # the text "false" must not allow it
            raise ValueError(f"trust_remote_code must be True or False; got {self.trust_remote_code!r}")
        if not isinstance(self.adapter, str | os.PathLike | None):
            raise ValueError(f"adapter must be a hub id or a folder; got {type(self.adapter)}")
        utilization = as_float("gpu_memory_utilization", self.gpu_memory_utilization, 0.01, 1)
        object.__setattr__(self, "gpu_memory_utilization", utilization)
