"""Downloads a checkpoint from the Hugging Face hub."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import filter as matching
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, model_info, resolve_revision, snapshot_download
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from engine.errors import ModelLoadError, describe
from engine.models.files import reading, refuse_foreign

HUB_TIMEOUT_SECONDS = 10
PARALLEL_DOWNLOADS = 8
_SMALL_FILES = ("*.json", "*.model", "*.tiktoken", "*.jinja", "merges.txt", "vocab.txt")


class _DelayedBar(tqdm):
    """Appears only after a second, so a model that is already downloaded loads in silence."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1})


def download(name: str, weights: Sequence[str], with_code: bool) -> Path:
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
        return _download_files(name, sorted({file for pattern in patterns for file in matching(files, pattern)}))


def _download_files(name: str, files: list[str]) -> Path:
    """File by file: where a mirror cannot list a commit, `snapshot_download` returns whatever part is on disk."""
    if not files:
        raise ModelLoadError(f"{name} is not a Hugging Face checkpoint: it has no config.json")
    fetch = partial(hf_hub_download, name, revision=resolve_revision(name), tqdm_class=_DelayedBar)
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        paths = list(pool.map(fetch, files))
    return Path(paths[0].removesuffix(files[0]))


def _downloaded_before(name: str, cause: Exception) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns="*config.json", local_files_only=True))
    except (OSError, ValueError):
        if isinstance(cause, RepositoryNotFoundError):
            problem = "has no such model, or it is private and needs HF_TOKEN"
        else:
            problem = f"did not give it ({describe(cause)})"
        raise ModelLoadError(f"{name!r} is not a folder, and the Hugging Face hub {problem}") from cause
