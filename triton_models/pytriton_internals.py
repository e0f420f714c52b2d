"""Everything that relies on parts of PyTriton 0.7.0 outside its documented API.

This module is the reason for the exact version pin. Check it first when raising the pin.
"""

import atexit
import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytriton.model_config import DeviceKind, Tensor
from pytriton.model_config.generator import ModelConfigGenerator
from pytriton.model_config.triton_model_config import TensorSpec, TritonModelConfig
from pytriton.models.manager import ModelManager
from pytriton.models.model import Model, _inject_triton_context
from pytriton.proxy.types import Request
from pytriton.server.triton_server import TritonServer
from pytriton.triton import TRITONSERVER_DIST_DIR, Triton, TritonConfig, TritonLifecyclePolicy, TritonSecurityConfig
from pytriton.utils.distribution import get_libs_path, get_stub_path


class TritonWithProxy(Triton):
    """`bind` writes each model into a repository under `folder`, with `proxy_files` in place of PyTriton's proxy."""

    def __init__(self, config: TritonConfig, folder: Path, proxy_files: Sequence[Path]) -> None:
        super().__init__(
            config=config,
            workspace=folder / "pytriton",
            triton_lifecycle_policy=TritonLifecyclePolicy(launch_triton_on_startup=False, local_model_store=True),
            # A token would be on show in the process list. The front closes those routes.
            security_config=TritonSecurityConfig(restricted_endpoints=[]),
        )
        atexit.unregister(self.stop)  # the caller runs the process
        self._folder = folder.resolve()
        self._model_manager = _ProxyWriter(self._workspace.model_store_path, proxy_files)

    def command(self, backends: Path, shared_memory_prefix: str) -> list[str]:
        """The command that serves the bound models, when run in `folder`."""
        # PyTriton would copy the whole server. Links take no time.
        shipped = TRITONSERVER_DIST_DIR / "backends" / "python"
        stub = get_stub_path(f"{sys.version_info.major}.{sys.version_info.minor}")
        (backends / "python").mkdir()
        for file in (shipped / "libtriton_python.so", shipped / "triton_python_backend_utils.py", stub):
            (backends / "python" / file.name).symlink_to(file)
        self._triton_server_config.update_config(
            {
                # Relative, because both PyTriton and Triton split their arguments at spaces.
                "model-repository": self._workspace.model_store_path.relative_to(self._folder),
                "backend-directory": backends.resolve().relative_to(self._folder),
                # The second counts the threads that carry a proxy's replies, and two of its own send any.
                "backend-config": [
                    f"python,shm-region-prefix-name={shared_memory_prefix}",
                    "python,thread-pool-size=2",
                ],
                "pinned-memory-pool-byte-size": 0,
                "log-info": bool(self._config.log_verbose),
            }
        )
        # Completing a config would start each proxy's interpreter twice.
        arguments = ["--disable-auto-complete-config", *self._triton_server_config.to_args_list()]
        return [str(TRITONSERVER_DIST_DIR / "bin" / "tritonserver"), *arguments]


class _ProxyWriter(ModelManager):
    def __init__(self, repository: Path, proxy_files: Sequence[Path]) -> None:
        super().__init__(triton_url="")
        self._repository = repository
        self._proxy_files = proxy_files

    def add_model(self, model: Model, load_model: bool = False) -> None:
        super().add_model(model)
        config = model._get_triton_model_config()
        config.backend_parameters = {}  # only PyTriton's proxy reads them, and clients can see them
        ModelConfigGenerator(config).to_file(self._repository / model.model_name / "config.pbtxt")
        code_folder = self._repository / model.model_name / str(model.model_version)
        code_folder.mkdir()
        for file in self._proxy_files:
            shutil.copy(file, code_folder)
        # Decorators such as `@fill_optionals` read the model's config from the context.
        for function in model.infer_functions:
            owner = getattr(function, "__self__", function)
            context = getattr(owner, "__triton_context__", model.triton_context)
            context.model_configs[function] = config
            _inject_triton_context(context, function)


def write_model_config(
    path: Path, inputs: Sequence[Tensor], outputs: Sequence[Tensor], max_batch_size: int, decoupled: bool
) -> None:
    """The `config.pbtxt` of a Python model with one instance, which gets each request as it arrives."""
    config = TritonModelConfig(
        model_name="",  # Triton then takes the folder's, so the model can be renamed
        max_batch_size=max_batch_size,
        batching=max_batch_size > 0,
        instance_group={DeviceKind.KIND_CPU: 1},  # by default there would be one for each GPU
        decoupled=decoupled,
        inputs=[TensorSpec(each.name, each.shape, each.dtype, each.optional) for each in inputs],
        outputs=[TensorSpec(each.name, each.shape, each.dtype) for each in outputs],
    )
    ModelConfigGenerator(config).to_file(path)


def triton_environment() -> dict[str, str]:
    """An environment in which Triton's embedded Python is this interpreter, with its packages."""
    environment = dict(os.environ)
    _prepend(environment, "LD_LIBRARY_PATH", get_libs_path())
    # The embedded interpreter finds its virtual environment from the first `python3` on PATH.
    _prepend(environment, "PATH", Path(sys.exec_prefix) / "bin")
    return _with_our_libpython(environment)


def as_pytriton_request(inputs: Any, parameters: Any) -> Request:
    """What an inference function gets a list of. Decorators edit it in place, so it holds copies."""
    return Request(dict(inputs.items()), dict(parameters or {}))


def fix_libpython_for_stock_triton() -> None:
    """Makes every `pytriton.triton.Triton` in this process load the right libpython.

    Setting LD_LIBRARY_PATH in `os.environ` would do too, but would reach every other child process.
    """
    stock_environment = TritonServer._get_env
    TritonServer._get_env = lambda server: _with_our_libpython(stock_environment(server))


def _with_our_libpython(environment: dict[str, str]) -> dict[str, str]:
    # Triton's stub links to libpython by name. Under pyenv, uv or conda the loader would find the
    # system's, which crashes on this interpreter's standard library, or find none.
    library = f"libpython{sys.version_info.major}.{sys.version_info.minor}.so.1.0"
    # LIBDIR is where Python was built to live, which is wrong once it has been moved.
    for folder in (Path(sys.base_prefix) / "lib", Path(sysconfig.get_config_var("LIBDIR"))):
        if (folder / library).exists():
            _prepend(environment, "LD_LIBRARY_PATH", folder)
            break
    return environment


def _prepend(environment: dict[str, str], variable: str, folder: Path) -> None:
    rest = environment.get(variable)
    environment[variable] = f"{folder}{os.pathsep}{rest}" if rest else str(folder)
