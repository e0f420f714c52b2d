"""The folder that Triton runs from: its Python backend, and a model repository of proxies."""

import shutil
import tempfile
from pathlib import Path

from triton_models import NonBlockingModel
from triton_models.pytriton_internals import python_backend_files, write_model_config

_PROXY_FILES = [Path(__file__).parent / "proxy" / name for name in ("model.py", "channel.py")]


class Workspace:
    """A temporary folder that only our user can enter."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="tideloop-"))
        self.model_repository = self.path / "models"
        self.backends = self.path / "backends"
        python_backend = self.backends / "python"
        python_backend.mkdir(parents=True)
        for file in python_backend_files():
            (python_backend / file.name).symlink_to(file)

    def add_proxy(
        self, model: NonBlockingModel, *, version: int, max_batch_size: int, max_requests_in_flight: int
    ) -> Path:
        """Puts a proxy for `model` in the repository. Returns the socket that it will connect to."""
        folder = self.model_repository / model.name
        code_folder = folder / str(version)
        code_folder.mkdir(parents=True)
        for file in _PROXY_FILES:
            shutil.copy(file, code_folder)
        socket_path = folder / "dispatcher.sock"
        parameters = {"socket": str(socket_path), "max_requests_in_flight": str(max_requests_in_flight)}
        write_model_config(folder / "config.pbtxt", model, max_batch_size, parameters)
        return socket_path

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
