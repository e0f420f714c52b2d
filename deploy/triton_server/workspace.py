"""The folder that Triton runs from: its Python backend, and a model repository of proxies."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from deploy.settings import TritonSettings
from triton_models.deployable import NonBlockingModel
from triton_models.pytriton_internals import python_backend_files, write_model_config

SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "tideloop-triton-"
_PROXY_FILES = [Path(__file__).parent / "proxy" / name for name in ("model.py", "channel.py")]


class Workspace:
    """A temporary folder that only our user can enter. It is locked for as long as it is in use."""

    def __init__(self) -> None:
        _remove_abandoned()
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._lock = os.open(self.path, os.O_RDONLY)
        # Not every file system has locks. Where this fails, so does the test for an abandoned folder.
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.shared_memory_prefix = f"{self.path.name}-"
        self.model_repository = self.path / "models"
        self.backends = self.path / "backends"
        self._withdrawn = self.path / "withdrawn"
        python_backend = self.backends / "python"
        for folder in (self.model_repository, self._withdrawn, python_backend):
            folder.mkdir(parents=True)
        for file in python_backend_files():
            (python_backend / file.name).symlink_to(file)

    def add_proxy(self, model: NonBlockingModel, settings: TritonSettings) -> Path:
        """Puts a proxy for `model` in the repository. Returns the socket that it will connect to."""
        folder = self.model_repository / model.name
        code_folder = folder / str(settings.triton_model_version)
        code_folder.mkdir(parents=True)
        for file in _PROXY_FILES:
            shutil.copy(file, code_folder)
        # A file in the way: Triton would take new bytecode for a change to the model, and load it again.
        (code_folder / "__pycache__").touch()
        socket_path = Path(tempfile.mkdtemp(dir=self.path)) / "dispatcher.sock"
        parameters = {"socket": str(socket_path), "max_requests_in_flight": str(settings.max_requests_in_flight)}
        write_model_config(folder / "config.pbtxt", model, settings.max_batch_size, parameters)
        return socket_path

    def offer_models(self, offered: bool) -> None:
        """Triton watches the repository. A model that leaves it stops being ready, and finishes what it has."""
        source, target = self._withdrawn, self.model_repository
        if not offered:
            source, target = target, source
        for folder in list(source.iterdir()):
            folder.rename(target / folder.name)

    def remove(self) -> None:
        _remove(self.path)
        os.close(self._lock)


def _remove_abandoned() -> None:
    """Removes what is left of servers whose processes were all killed at once."""
    # A workspace is locked before it has any content.
    for backends in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/backends"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            folder = os.open(backends.parent, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            cleanup.callback(os.close, folder)
            if os.fstat(folder).st_uid == os.getuid():
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(backends.parent)


def _remove(workspace: Path) -> None:
    for region in SHARED_MEMORY.glob(f"{workspace.name}-*"):
        region.unlink(missing_ok=True)
    shutil.rmtree(workspace, ignore_errors=True)
