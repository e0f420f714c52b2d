"""Everything that relies on parts of PyTriton 0.7.0 outside its documented API.

This module is the reason for the exact version pin. Check it first when raising the pin.
"""

import os
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytriton.model_config import DeviceKind, Tensor
from pytriton.model_config.generator import ModelConfigGenerator
from pytriton.model_config.triton_model_config import TensorSpec, TritonModelConfig
from pytriton.server.triton_server import TritonServer
from pytriton.triton import TRITONSERVER_DIST_DIR
from pytriton.utils.distribution import get_libs_path, get_stub_path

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


def write_model_config(
    path: Path,
    *,
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    max_batch_size: int,
    parameters: Mapping[str, str],
) -> None:
    """Writes the `config.pbtxt` that `Triton.bind` would, without a dynamic batcher."""
    config = TritonModelConfig(
        model_name=name,
        max_batch_size=max_batch_size,
        instance_group={DeviceKind.KIND_CPU: 1},
        backend_parameters=dict(parameters),
        inputs=[_as_spec(tensor) for tensor in inputs],
        outputs=[_as_spec(tensor) for tensor in outputs],
    )
    ModelConfigGenerator(config).to_file(path)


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


def _as_spec(tensor: Tensor) -> TensorSpec:
    return TensorSpec(name=tensor.name, shape=tensor.shape, dtype=tensor.dtype, optional=tensor.optional)
