"""The formats that a model can be exported in."""

import os
import pkgutil
from pathlib import Path
from typing import Any

from deploy.export.destination import ExportError, check_destination, staged

# Each writer takes (model, folder, *, progress, **options). They are imported on use, as they need torch.
WRITERS = {"hf": "deploy.export.huggingface:write_huggingface", "triton": "deploy.export.triton:write_triton"}
MODEL_OPTIONS = ("revision", "tokenizer", "adapter", "rope_scaling", "trust_remote_code")


def export(
    model: Any,
    out: str | os.PathLike[str],
    format: str = "hf",
    *,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Path:
    """Writes any model that the engine loads to the folder `out`, and returns that folder's full path.

    The `options` are `revision`, `tokenizer`, `adapter`, `rope_scaling` and `trust_remote_code`, as the engine takes
    them. The format `triton` also takes those of `deploy.export.triton.write_triton`.
    """
    if format not in WRITERS:
        raise ValueError(f"format must be one of {', '.join(WRITERS)}; got {format!r}")
    if format == "hf" and (others := [name for name in options if name not in MODEL_OPTIONS]):
        raise ValueError(f"{', '.join(others)} cannot apply to the format hf, which keeps the weights as they are")
    if not isinstance(overwrite, bool):  # the text "false" must not allow it
        raise ValueError(f"overwrite must be True or False; got {overwrite!r}")
    destination = Path(out).expanduser().resolve()
    try:
        check_destination(destination, overwrite, [model, *map(options.get, ("tokenizer", "adapter", "draft_model"))])
        with staged(destination, overwrite) as folder:
            pkgutil.resolve_name(WRITERS[format])(model, folder, progress=progress, **options)
    except OSError as error:
        raise ExportError(f"cannot write {destination}: {error.strerror or error}") from error
    return destination
