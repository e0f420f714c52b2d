"""A GPU that does nothing, and counts what it is asked for. It replaces only torch's and Triton's own entry points.

A real launch costs the host some microseconds and a stubbed one next to none, so this flatters whoever launches more.
"""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from triton.runtime.interpreter import InterpretedFunction

from engine.backends.torch.device import Device

calls: Counter[str] = Counter()


def _counting(name: str) -> Callable[..., None]:
    def count(*arguments: Any, **options: Any) -> None:
        calls[name] += 1

    return count


def _nothing(*arguments: Any, **options: Any) -> None:
    pass


class _Queue:
    """Stands for a stream, an event and a graph."""

    __init__ = wait_stream = _nothing
    replay = _counting("launches")
    _waits_before = -1

    def record(self) -> None:
        self._waits_before = calls["waits"]

    def query(self) -> bool:
        """As on a GPU that is never ahead of the host."""
        return calls["waits"] > self._waits_before

    synchronize = _counting("waits")


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    calls["launches"] += 1
    return x.new_empty(x.shape[0], weight.shape[0])


def _mm(x: torch.Tensor, matrix: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    calls["launches"] += 1
    return x.new_empty(x.shape[0], matrix.shape[1]) if out is None else out


def install() -> None:
    """For good, and before the backend is imported. Tensors stay in host memory."""
    torch.set_num_threads(1)  # or a copy, which costs a real host no work, would wake other threads and wait for them
    start, zeros = Device.__init__, torch.zeros

    def start_as_gpu(device: Device, where: torch.device) -> None:
        start(device, where)
        device.is_gpu = True

    def no_context(*arguments: Any, **options: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    replacements: dict[object, dict[str, Any]] = {
        Device: {"__init__": start_as_gpu},
        InterpretedFunction: {"run": _counting("launches")},
        torch: {"mm": _mm, "zeros": lambda *size, pin_memory=False, **options: zeros(*size, **options)},
        torch.nn.functional: {"linear": _linear},
        torch.cuda: {
            **dict.fromkeys(("Stream", "Event", "CUDAGraph", "current_stream"), _Queue),
            **dict.fromkeys(("device", "stream", "graph"), no_context),
            **dict.fromkeys(("graph_pool_handle", "empty_cache", "synchronize"), _nothing),
            "mem_get_info": lambda device: (2**36, 2**36),
        },
    }
    for owner, attributes in replacements.items():
        for name, replacement in attributes.items():
            setattr(owner, name, replacement)
