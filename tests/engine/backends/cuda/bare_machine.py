"""A pytest plugin that hides the packages which a GPU machine may lack, as `make gpu-check` must do without them."""

import importlib
import sys

HIDDEN = (
    *("engine.backends.cpu._native", "fastapi", "gguf", "greenback", "httptools", "llguidance", "openai", "peft"),
    *("pydantic", "pydantic_core", "pytriton", "ray", "setproctitle", "tritonclient", "uvicorn"),
)
BENCHMARKS = ("__main__", "gpu_load", "harness.worker", "runners.tideloop_runner", "runners.transformers_runner")


def pytest_configure():
    sys.modules.update(dict.fromkeys(HIDDEN))
    for name in BENCHMARKS:
        importlib.import_module(f"benchmarks.{name}")
