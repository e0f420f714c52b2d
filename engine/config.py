"""An engine's settings, checked once."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from engine.coerce import check_fields, integer, number, one_of

DEFAULT_BATCH_SIZE = 64  # the cuda backend's follows its GPU's memory

POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def is_revision(value: Any) -> bool:
    """It also names a file in the hub's cache."""
    return isinstance(value, str) and bool(re.fullmatch(r"[^\s/\0][^\s\0]{0,199}", value)) and ".." not in value


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The options of `from_pretrained`. `docs/engine.md` explains each."""

    revision: str | None = None
    device: Any = "auto"
    dtype: Annotated[Any, one_of("auto", "float32", "bfloat16", "float16")] = "auto"
    backend: Annotated[str, one_of("auto", "cpu", "cuda", "torch", "transformers")] = "auto"
    quantization: Annotated[str | None, one_of(None, "int8", "int4", "w8a8")] = None
    speculation: Annotated[str, one_of("auto", "off", "lookup", "self")] = "auto"
    draft_model: Any = None
    max_batch_size: Annotated[int | None, integer(1, 2**16)] = None
    max_seq_len: Annotated[int | None, integer(2)] = None
    rope_scaling: dict[str, Any] | None = None
    kv_cache_bytes: Annotated[int | None, integer(1, 2**48)] = None
    kv_cache_memory_share: Annotated[float, number(0.001, 1)] = 0.5
    prefix_cache_bytes: Annotated[int | None, integer(0, 2**48)] = None
    gpu_memory_utilization: Annotated[float, number(0.01, 1)] = 0.9
    max_queued_requests: Annotated[int, integer(1, 2**24)] = 16384
    max_step_tokens: Annotated[int | None, integer(1, 2**16)] = None
    prefill_slowdown: Annotated[float | None, number(1, 2**16)] = None
    num_threads: Annotated[int | None, integer(1, 1024)] = None
    data_parallel_size: Annotated[int, integer(1, 1024)] = 1
    tensor_parallel_size: Annotated[int, integer(1, 64)] = 1
    ray_address: str | None = None
    engine_process: Annotated[str | None, one_of(None, "same", "own", "auto")] = None
    trust_remote_code: bool = False
    tokenizer: Any = None
    adapter: Any = None
    lora_adapters: Mapping[str, Any] | None = None
    max_adapter_bytes: Annotated[int, integer(1, 2**48)] = 2**30
    tool_format: str = "auto"
    reasoning_format: str = "auto"
    pooling: Annotated[str | None, one_of(None, *POOLING_MODES)] = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        if not isinstance(self.trust_remote_code, bool):  # the text "false" must not allow it
            raise ValueError(f"trust_remote_code must be True or False; got {self.trust_remote_code!r}")
        for name in ("adapter", "draft_model"):
            if not isinstance(source := getattr(self, name), str | os.PathLike | None):
                raise ValueError(f"{name} must be a hub id or a folder; got {type(source)}")
        if self.revision is not None and not is_revision(self.revision):
            raise ValueError(f"revision must be the name of a branch, a tag or a commit; got {self.revision!r}")
        if not isinstance(self.rope_scaling, dict | None):
            raise ValueError(f"rope_scaling must be a dict, as in config.json; got {self.rope_scaling!r}")
        if not isinstance(self.lora_adapters, Mapping | None):
            raise ValueError(f"lora_adapters must map names to folders or hub ids; got {type(self.lora_adapters)}")
        check_fields(self, EngineConfig)
        if self.engine_process == "same" and (self.data_parallel_size > 1 or self.ray_address is not None):
            raise ValueError("engine_process='same' cannot apply: each replica runs in a process of its own")
        if self.draft_model is not None and self.speculation != "auto":
            raise ValueError(f"draft_model needs speculation='auto', not {self.speculation!r}")
