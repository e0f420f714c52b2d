"""Downloads a checkpoint from the Hugging Face hub, or finds the copy that was downloaded before."""

import contextlib
import logging
import re
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants
from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from engine.errors import ModelLoadError, describe
from engine.models.files import MODEL_WEIGHTS, first_file, reading, refuse_foreign, shard_of_tensors
from engine.models.gguf import naming

logger = logging.getLogger(__name__)

HUB_TIMEOUT_SECONDS = 10
PARALLEL_DOWNLOADS = 8
_SMALL_FILES = ("*.json", "*.model", "*.tiktoken", "*.jinja", "merges.txt", "vocab.txt")
_MODULE_FILE = re.compile(r"[1-9]\d*_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")


class _DelayedBar(tqdm):
    """Appears only after a second, so a model that is already downloaded loads in silence."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1})


def download(name: str, revision: str | None, weights: Sequence[str], with_code: bool) -> Path:
    """The small files, and the first of `weights` that the repository has, with the shards that it names."""
    name, choice = naming.split_choice(name) if MODEL_WEIGHTS[0] in weights else (name, None)
    repository = _Repository(name, revision or constants.DEFAULT_REVISION, choice)
    try:
        return repository.update(weights, with_code)
    except ModelLoadError:
        raise
    except Exception as error:  # the hub's client and its transports each raise their own kinds
        if (earlier := repository.downloaded(weights)) is None:
            raise ModelLoadError(
                f"{name!r} is not a folder, and the Hugging Face hub {_why(error, revision)}"
            ) from error
        if not isinstance(error, OfflineModeIsEnabled):
            logger.warning("Using an earlier download of %s, as the Hugging Face hub %s", name, _why(error, revision))
        return earlier


class _Repository:
    """One revision of it, and its place in the cache that all of Hugging Face's libraries share."""

    def __init__(self, name: str, revision: str, gguf_choice: str | None) -> None:
        self._name, self._revision, self._choice = name, revision, gguf_choice
        with reading(f"{name!r}, which is neither a folder nor a hub id"):
            self._cache = Path(constants.HF_HUB_CACHE).expanduser() / repo_folder_name(repo_id=name, repo_type="model")
        self._reference = self._cache / "refs" / revision

    def update(self, weights: Sequence[str], with_code: bool) -> Path:
        """File by file: where a mirror cannot list a commit, `snapshot_download` returns whatever part is on disk."""
        api = HfApi()
        # Unlike the download, this has a time limit.
        listing = api.model_info(self._name, revision=self._revision, timeout=HUB_TIMEOUT_SECONDS)
        commit, files = str(listing.sha), [file.rfilename for file in listing.siblings or ()]
        fetch = partial(api.hf_hub_download, self._name, revision=commit, tqdm_class=_DelayedBar)
        gguf = naming.choose(self._name, files, self._choice) if self._wants_gguf(files, weights) else []
        large, small = (gguf, []) if gguf else (_weight_files(files, weights, fetch), _small_files(files, with_code))
        if weights and not large:
            refuse_foreign(self._name, files)
        if not small and not gguf:
            raise ModelLoadError(f"{self._name} is not a Hugging Face checkpoint: it has no config.json")
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            for group in (small, large):  # in this order, so that a copy with all its weights is complete
                list(pool.map(fetch, group))
        # Only now, so that a failed update leaves the earlier copy in use. Nor may a tokenizer alone displace one.
        if commit != self._revision and (large or not first_file(self._snapshot(), MODEL_WEIGHTS)):
            self._refer_to(commit)
        return self._cache.joinpath("snapshots", commit, *gguf[:1])

    def downloaded(self, weights: Sequence[str]) -> Path | None:
        folder = self._snapshot()
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        if self._wants_gguf(files, weights):
            gguf = naming.choose(self._name, files, self._choice) if naming.models_among(files, self._choice) else []
            return folder / gguf[0] if gguf and set(gguf) <= set(files) else None
        needed = _weight_files(files, weights, folder.joinpath) if weights else files
        return folder if needed and set(needed) <= set(files) else None

    def _wants_gguf(self, files: Sequence[str], weights: Sequence[str]) -> bool:
        return self._choice is not None or (MODEL_WEIGHTS[0] in weights and set(weights).isdisjoint(files))

    def _snapshot(self) -> Path:
        commit = self._reference.read_text().strip() if self._reference.is_file() else self._revision
        return self._cache / "snapshots" / commit

    def _refer_to(self, commit: str) -> None:
        if self._snapshot().name != commit:
            with contextlib.suppress(OSError):  # a cache may be read-only
                self._reference.parent.mkdir(parents=True, exist_ok=True)
                (new := self._cache / "refs" / f"{uuid.uuid4().hex}.tmp").write_text(commit)
                new.replace(self._reference)  # at once, as other processes may be reading it


def _small_files(files: Sequence[str], with_code: bool) -> list[str]:
    """Other folders hold other forms of the model, such as `original/` and `onnx/`."""
    own = [file for file in files if file.rpartition("/")[0] in ("", "additional_chat_templates")]
    code = [file for file in files if with_code and file.endswith(".py")]
    # The modules that follow a sentence-transformers model's transformer, with their weights.
    modules = [file for file in files if "modules.json" in files and _MODULE_FILE.fullmatch(file)]
    return code + modules + [file for file in own if any(fnmatchcase(file, pattern) for pattern in _SMALL_FILES)]


def _weight_files(files: Sequence[str], weights: Sequence[str], fetch: Callable[[str], Any]) -> list[str]:
    chosen = [name for name in weights if name in files][:1]
    if chosen and chosen[0].endswith(".index.json"):
        return sorted(set(shard_of_tensors(Path(fetch(chosen[0]))).values()))
    return chosen


def _why(error: Exception, revision: str | None) -> str:
    if isinstance(error, GatedRepoError):
        return "gives it only to those who accept its terms; do that on its page, and set HF_TOKEN to your access token"
    if isinstance(error, RepositoryNotFoundError):
        return "has no such model, or it is private and needs HF_TOKEN"
    if isinstance(error, RevisionNotFoundError):
        return f"has no revision {revision!r} of it"
    return f"did not give it ({describe(error)})"
