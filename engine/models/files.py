"""Finds a checkpoint's folder, on disk or on the Hugging Face hub, and says what a foreign one is."""

import ctypes
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import filter as matching
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, model_info, resolve_revision, snapshot_download
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from engine.errors import ModelLoadError, describe

HUB_TIMEOUT_SECONDS = 10
PARALLEL_DOWNLOADS = 8
# Each in order of preference: a repository often has the same weights in several forms.
MODEL_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_SMALL_FILES = ("*.json", "*.model", "*.tiktoken", "*.jinja", "merges.txt", "vocab.txt")

_FOREIGN_FORMATS = {
    ("*.nemo", "context/model.yaml", "latest_checkpointed_iteration.txt", "*.distcp"): (
        "a Megatron or NeMo checkpoint; download it, and give its path"
    ),
    ("*.gguf",): (
        "a GGUF model; convert it with transformers' "
        "`AutoModelForCausalLM.from_pretrained(folder, gguf_file=name).save_pretrained(new_folder)`"
    ),
    ("*.engine", "rank0.safetensors"): (
        "built for TensorRT-LLM and cannot be converted back; use the Hugging Face checkpoint that it was built from"
    ),
    ("*.onnx", "openvino_model.xml"): (
        "an ONNX or OpenVINO export and cannot be converted back; use the Hugging Face checkpoint that it came from"
    ),
    ("consolidated*.pth", "consolidated*.safetensors"): (
        "in Meta's or Mistral's own format; convert it with transformers' "
        "convert_llama_weights_to_hf.py or convert_mistral_weights_to_hf.py"
    ),
}


class _DelayedBar(tqdm):
    """Appears only after a second, so a model that is already downloaded loads in silence."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1})


@contextmanager
def reading(what: object) -> Iterator[None]:
    try:
        yield
    except ModelLoadError:
        raise
    except Exception as error:  # the hub, transformers, PEFT and safetensors each raise their own kinds
        raise ModelLoadError(f"cannot load {what}: {describe(error)}") from error


def first_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        settings = json.loads(path.read_bytes())  # from bytes, a byte order mark or UTF-16 is understood
    if not isinstance(settings, dict):
        raise ModelLoadError(f"cannot load {path}: it is not a JSON object")
    return settings


def find_folder(source: str | os.PathLike[str], weights: Sequence[str] = (), *, with_code: bool = False) -> Path:
    """From the hub come the small files, and the first of the patterns in `weights` that the repository has."""
    name = os.fspath(source)
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path.resolve()
    if not name or path.exists() or name.startswith(("/", ".", "~")):
        if path.is_file():
            refuse_foreign(name, [path.name])
        raise ModelLoadError(f"{name!r} is not a folder")

    try:
        # Unlike the download, this has a time limit.
        files = [file.rfilename for file in model_info(name, timeout=HUB_TIMEOUT_SECONDS).siblings or ()]
    except Exception as error:
        return _downloaded_before(name, error)
    wanted = [pattern for pattern in weights if matching(files, pattern)][:1]
    if weights and not wanted:
        refuse_foreign(name, files)
    patterns = [*_SMALL_FILES, *wanted, *(["*.py"] if with_code else [])]
    with reading(f"{name!r} from the Hugging Face hub"):
        return _download(name, sorted({file for pattern in patterns for file in matching(files, pattern)}))


def _download(name: str, files: list[str]) -> Path:
    """File by file: where a mirror cannot list a commit, `snapshot_download` returns whatever part is on disk."""
    if not files:
        raise ModelLoadError(f"{name} is not a Hugging Face checkpoint: it has no config.json")
    download = partial(hf_hub_download, name, revision=resolve_revision(name), tqdm_class=_DelayedBar)
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        paths = list(pool.map(download, files))
    return Path(paths[0].removesuffix(files[0]))


def refuse_foreign(name: object, files: Sequence[str]) -> None:
    for patterns, explanation in _FOREIGN_FORMATS.items():
        if any(matching(files, pattern) for pattern in patterns):
            raise ModelLoadError(f"{name} is not a Hugging Face checkpoint: it is {explanation}")


def _downloaded_before(name: str, cause: Exception) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns="*config.json", local_files_only=True))
    except (OSError, ValueError):
        if isinstance(cause, RepositoryNotFoundError):
            problem = "has no such model, or it is private and needs HF_TOKEN"
        else:
            problem = f"did not give it ({describe(cause)})"
        raise ModelLoadError(f"{name!r} is not a folder, and the Hugging Face hub {problem}") from cause


def trim_heap() -> None:
    """Returns what reading has freed to the system. glibc would keep it, which raises the peak while loading."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
