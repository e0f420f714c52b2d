"""Everything that relies on parts of PyTriton 0.7.0 outside its documented API.

This module is the reason for the exact version pin. Check it first when raising the pin.
"""

import os
import sys
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pytriton.decorators import TritonContext
from pytriton.model_config import DeviceKind, Tensor
from pytriton.model_config.generator import ModelConfigGenerator
from pytriton.model_config.triton_model_config import TensorSpec, TritonModelConfig
from pytriton.models.model import _inject_triton_context
from pytriton.proxy.types import Request
from pytriton.server.triton_server import TritonServer
from pytriton.triton import TRITONSERVER_DIST_DIR
from pytriton.utils.distribution import get_libs_path, get_stub_path

from triton_models.deployable import Call, NonBlockingModel

TRITON_EXECUTABLE: Path = TRITONSERVER_DIST_DIR / "bin" / "tritonserver"


def python_backend_files() -> list[Path]:
    """What Triton's `backends/python` folder must hold to run models on this Python version."""
    backend = TRITONSERVER_DIST_DIR / "backends" / "python"
    stub = get_stub_path(f"{sys.version_info.major}.{sys.version_info.minor}")
    return [backend / "libtriton_python.so", backend / "triton_python_backend_utils.py", stub]


def triton_environment() -> dict[str, str]:
    """An environment in which Triton's embedded Python is this interpreter, with its packages."""
    environment = dict(os.environ)
    _prepend(environment, "LD_LIBRARY_PATH", get_libs_path())
    # The embedded interpreter finds its virtual environment from the first `python3` on PATH.
    _prepend(environment, "PATH", Path(sys.exec_prefix) / "bin")
    return _with_our_libpython(environment)


def write_model_config(path: Path, model: NonBlockingModel, max_batch_size: int, parameters: Mapping[str, str]) -> None:
    """Writes the `config.pbtxt` that `Triton.bind` would, without a dynamic batcher."""
    config = _model_config(model, max_batch_size)
    config.backend_parameters = dict(parameters)
    ModelConfigGenerator(config).to_file(path)


def give_triton_context(function: Callable[..., Any], model: NonBlockingModel, max_batch_size: int) -> None:
    """As `Triton.bind` does. Decorators such as `@fill_optionals` read the model's config from it."""
    context = getattr(getattr(function, "__self__", function), "__triton_context__", None) or TritonContext()
    context.model_configs[function] = _model_config(model, max_batch_size)
    _inject_triton_context(context, function)


def as_pytriton_request(call: Call) -> Request:
    """What an inference function gets a list of. Decorators edit it in place, so it holds copies."""
    return Request(dict(call.inputs), dict(call.parameters))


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


def _model_config(model: NonBlockingModel, max_batch_size: int) -> TritonModelConfig:
    return TritonModelConfig(
        model_name=model.name,
        max_batch_size=max_batch_size,
        batching=model.batched,
        decoupled=model.decoupled,
        instance_group={DeviceKind.KIND_CPU: 1},
        inputs=[_as_spec(tensor, f"INPUT_{number}") for number, tensor in enumerate(model.inputs, 1)],
        outputs=[_as_spec(tensor, f"OUTPUT_{number}") for number, tensor in enumerate(model.outputs, 1)],
    )


def _as_spec(tensor: Tensor, default_name: str) -> TensorSpec:
    return TensorSpec(
        name=tensor.name or default_name, shape=tensor.shape, dtype=tensor.dtype, optional=tensor.optional
    )
