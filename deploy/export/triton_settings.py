"""The `model.json` of an exported repository. It is checked when it is written, and again when Triton loads it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from deploy.cli.engine_flags import WIRE_FORMATS
from engine.coerce import check_fields, number, one_of
from engine.config import EngineConfig
from engine.params import MAX_TIMEOUT

SETTINGS_FILE = "model.json"
WEIGHTS_FOLDER = "weights"
DRAFT_FOLDER = "draft_weights"


@dataclass(frozen=True)
class ServedSettings:
    primary_format: Annotated[str, one_of(*WIRE_FORMATS)] = "vllm_backend"
    engine: Annotated[str, one_of("dynamic", "static")] = "dynamic"
    request_timeout: Annotated[float, number(0.001, MAX_TIMEOUT)] = 600.0
    engine_options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        """`values` has the first three fields and the engine's options, side by side."""
        own = {name: values[name] for name in ("primary_format", "engine", "request_timeout") if name in values}
        options = {name: value for name, value in values.items() if name not in own}
        if unknown := options.keys() - {each.name for each in dataclasses.fields(EngineConfig)}:
            raise ValueError(f"there is no option {' or '.join(sorted(unknown))}")
        settings = cls(**own, engine_options=options)
        check_fields(settings, ServedSettings)
        settings.engine_config()
        return settings

    def engine_config(self) -> EngineConfig:
        return EngineConfig(**self.engine_options)

    def options_in(self, folder: Path) -> dict[str, Any]:
        """The engine's options. A draft model may be named by its place in `folder`."""
        draft = self.engine_options.get("draft_model")
        return self.engine_options | ({"draft_model": folder / draft} if draft and (folder / draft).is_dir() else {})

    def as_json(self) -> dict[str, Any]:
        config = self.engine_config()
        options = {name: getattr(config, name) for name in self.engine_options}
        if "device" in options:  # which may be a torch.device
            options["device"] = str(config.device)
        return {name: value for name, value in vars(self).items() if name != "engine_options"} | options
