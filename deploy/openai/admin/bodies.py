"""What the administration routes take. The names are vLLM's."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from deploy.openai.bodies import Body
from engine.params import MAX_ADAPTER_NAME

AdapterName = Annotated[str, Field(min_length=1, max_length=MAX_ADAPTER_NAME)]
PathName = Annotated[str, Field(min_length=1, max_length=4096)]


class LoadAdapterBody(Body):
    lora_name: AdapterName
    lora_path: PathName
    load_inplace: bool = False
    is_3d_lora_weight: Literal[False] = False


class UnloadAdapterBody(Body):
    lora_name: AdapterName


class UpdateWeightsBody(Body):
    path: PathName


class ModelQuery(BaseModel, extra="forbid"):
    model: str | None = None


class SleepQuery(ModelQuery):
    level: Annotated[int, Field(ge=1, le=2)] = 1
    mode: Literal["wait"] = "wait"


class WakeQuery(ModelQuery):
    tags: list[Literal["weights", "kv_cache"]] = []


class ResetQuery(ModelQuery):
    reset_running_requests: bool = False
    reset_external: bool = False  # there is no other cache, so it holds either way
