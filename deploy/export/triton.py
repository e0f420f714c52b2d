"""Writes a model repository that a stock `tritonserver` serves through its Python backend.

NAME/config.pbtxt
NAME/1/model.py      imports `triton_model.py` from the installed package
NAME/1/model.json    `triton_settings.py` reads it
NAME/1/weights/      a Hugging Face folder, as is draft_weights/ if there is a draft model
"""

import json
from pathlib import Path
from typing import Any

from deploy.export.destination import ExportError
from deploy.export.formats import MODEL_OPTIONS
from deploy.export.huggingface import write_huggingface
from deploy.export.triton_settings import DRAFT_FOLDER, SETTINGS_FILE, WEIGHTS_FOLDER, ServedSettings
from deploy.settings import check_model_name
from engine.config import DEFAULT_BATCH_SIZE, EngineConfig
from engine.execution.speculation.sources import open_draft_model
from engine.models.checkpoint import Checkpoint, ModelSource
from engine.models.configuration import sequence_limit

_MODEL_PY = '''"""Serves the weights beside this file. Triton's Python must have tideloop installed."""

from deploy.export.triton_model import TritonPythonModel
'''


def write_triton(
    model: ModelSource, folder: Path, *, progress: bool = True, triton_model_name: str | None = None, **options: Any
) -> None:
    """The `options` are those of `write_huggingface`, and what `model.json` may hold."""
    try:
        from triton_models.llm import FORMATS
        from triton_models.pytriton_internals import write_model_config
    except ImportError as error:
        raise ExportError(f"the format triton needs the package nvidia-pytriton: {error}") from error

    loading = {name: options.pop(name) for name in MODEL_OPTIONS if name in options}
    if loading.get("trust_remote_code"):
        options["trust_remote_code"] = True
    settings = ServedSettings.checked(options)
    wire = FORMATS[settings.primary_format]
    # The name that the launcher gives this format, so that the same clients work with both.
    name = "llm" + wire.suffix.removesuffix("_nemo") if triton_model_name is None else triton_model_name
    check_model_name(name)
    config = settings.engine_config()
    if config.max_seq_len is not None:
        checkpoint = Checkpoint(model, EngineConfig(max_seq_len=config.max_seq_len, **loading))
        sequence_limit(checkpoint.text_config, config.max_seq_len)
    if config.draft_model is not None:
        open_draft_model(Checkpoint(model, EngineConfig(**loading)), config.draft_model)

    version = folder / name / "1"
    (weights := version / WEIGHTS_FOLDER).mkdir(parents=True)
    write_huggingface(model, weights, progress=progress, dtype=config.dtype, **loading)
    if config.draft_model is not None:
        (draft := version / DRAFT_FOLDER).mkdir()
        write_huggingface(config.draft_model, draft, progress=progress)
        settings = ServedSettings.checked(options | {"draft_model": DRAFT_FOLDER})
    (version / "model.py").write_text(_MODEL_PY)
    (version / SETTINGS_FILE).write_text(json.dumps(settings.as_json(), indent=2) + "\n")
    max_rows = (config.max_batch_size or DEFAULT_BATCH_SIZE) if wire.batched else 0
    write_model_config(folder / name / "config.pbtxt", wire.inputs, wire.outputs, max_rows, wire.decoupled)
