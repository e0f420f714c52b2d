"""Stands in for CUDA's streams, events and graphs under the interpreter, and refuses what CUDA would refuse or spoil.

- A capture runs nothing. It refuses host reads, host copies, waits, new kernels and a second capture.
- A replay repeats the recorded calls on the recorded addresses, and fails if one of those has been freed.
- What a graph allocated is overwritten after each replay, as another graph of its pool may do.
- The device is as late as it may be: a copy to or from pinned memory ends only when the host waits for it.
"""

import contextlib
import threading
import weakref
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from engine.backends.torch.device import Device

aten = torch.ops.aten
HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "__bool__", "__int__", "__index__", "__float__"}
PRODUCTS = {aten.mm.default, aten.mm.out, aten.addmm.default, aten.addmm_.default}  # cuBLAS has a kernel for each size


class CudaError(RuntimeError):
    pass


def spoil(tensor):
    if tensor.is_floating_point():
        tensor.fill_(torch.nan)


class Address:
    """Where a tensor lay. Like a pointer, it keeps nothing alive."""

    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._place = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if (storage := self._storage()) is None:
            raise CudaError("an illegal memory access: the graph uses memory that was freed")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._place)


class Graph:
    def __init__(self, gpu):
        self._gpu, self._calls, self.allocated = gpu, [], []

    def record(self, function, arguments, options, result=None):
        self._calls.append((function, *tree_map_only(torch.Tensor, Address, (arguments, options)), result))

    def replay(self):
        self._gpu.counts["replays"] += 1
        with self._gpu.on_device():
            for function, *call, result in self._calls:
                arguments, options = tree_map_only(Address, Address.tensor, call)
                value = function(*arguments, **options)
                if result is not None:
                    result.copy_(value)
            for tensor in self.allocated:
                spoil(tensor)


class Event:
    """Also stands for a stream, which is an event after everything."""

    def __init__(self, gpu, is_stream=False):
        self._gpu, self._copies_before, self._is_stream = gpu, 0, is_stream

    def record(self):
        self._copies_before = len(self._gpu.copies)

    def query(self):
        return self._gpu.ended_copies >= self._copies_before

    def synchronize(self):
        self._gpu.wait(len(self._gpu.copies) if self._is_stream else self._copies_before)

    def wait_stream(self, other):
        pass


class _Functions(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in HOST_READS and self._gpu.is_watching and not self._gpu.is_pinned(arguments[0]):
            self._gpu.wait(len(self._gpu.copies))
        return function(*arguments, **options or {})


class _Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        gpu, options = self._gpu, options or {}
        if not gpu.is_watching:
            return operator(*arguments, **options)
        if operator is aten.copy_.default and any(map(gpu.is_pinned, arguments[:2])):
            return gpu.copy(*arguments)
        has_mask = operator is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in arguments[1])
        if has_mask or operator is aten.lift_fresh.default:  # the second makes a tensor of the host's numbers
            gpu.wait(len(gpu.copies))
        if operator.is_view:
            return operator(*arguments, **options)
        if operator in PRODUCTS:
            gpu.load((operator.name(), *(tuple(each.shape) for each in arguments[:3])))
        if gpu.graph is None:
            gpu.counts["launches"] += "empty" not in operator.name()
            return operator(*arguments, **options)
        if operator._schema.is_mutable:
            gpu.graph.record(operator, arguments, options)
            return options.get("out", arguments[0])
        spoil(result := operator(*arguments, **options))
        gpu.graph.allocated.append(result)
        if "empty" not in operator.name():
            gpu.graph.record(operator, arguments, options, result)
        return result


class StrictGpu:
    def __init__(self, patch):
        self.counts = Counter()
        self.copies, self.ended_copies = [], 0  # for each, what happens when it ends
        self.threads = []  # that used the device, in order
        self._local, self._capturing = threading.local(), threading.Lock()
        self._pinned, self._loaded = weakref.WeakSet(), set()
        start, zeros, run = Device.__init__, torch.zeros, InterpretedFunction.run

        def start_as_gpu(device, where):
            start(device, where)
            device.is_gpu = True

        def allocate(*size, pin_memory=False, **options):
            tensor = zeros(*size, **options)
            if pin_memory:
                self._pinned.add(tensor.untyped_storage())
            return tensor

        patch.setattr(Device, "__init__", start_as_gpu)
        patch.setattr(torch, "zeros", allocate)
        patch.setattr(InterpretedFunction, "run", lambda *arguments, **options: self._launch(run, arguments, options))
        for name, replacement in {
            "CUDAGraph": lambda: Graph(self),
            "Event": lambda: Event(self),
            "Stream": lambda device: Event(self, is_stream=True),
            "current_stream": lambda device=None: Event(self, is_stream=True),
            "stream": lambda stream: self._setting("is_on_side_stream", True),
            "device": self._device,
            "graph": self._capture,
            "graph_pool_handle": object,
            "empty_cache": self._refuse_during_any_capture,
            "mem_get_info": lambda device: (2**32, 2**32),
        }.items():
            patch.setattr(torch.cuda, name, replacement)

    @property
    def graph(self):
        """The one that this thread is capturing."""
        return getattr(self._local, "graph", None)

    @property
    def is_watching(self):
        return getattr(self._local, "is_watching", False)

    def on_device(self):
        """For work that a real device would do, and the host would not see."""
        return self._setting("is_watching", False)

    def is_pinned(self, tensor):
        return isinstance(tensor, torch.Tensor) and tensor.untyped_storage() in self._pinned

    def wait(self, copies):
        if self.graph is not None:
            raise CudaError("operation not permitted when stream is capturing")
        self.counts["waits"] += 1
        with self.on_device():
            while self.ended_copies < copies:
                self.ended_copies += 1
                end, self.copies[self.ended_copies - 1] = self.copies[self.ended_copies - 1], None
                end()

    def copy(self, target, source, non_blocking=False):
        if self.graph is not None:
            raise CudaError("a graph would repeat this copy, with whatever the host's memory then holds")
        sent = source.clone()

        def check_unchanged():
            if not torch.equal(source, sent):
                raise CudaError("the host wrote to pinned memory that was still being uploaded")

        if self.is_pinned(source):
            self.counts["uploads"] += 1
            target.copy_(sent)
            self.copies.append(check_unchanged)
        else:
            self.counts["downloads"] += 1
            target.fill_(0x7F)
            self.copies.append(lambda: target.copy_(sent))
        if not non_blocking:
            self.wait(len(self.copies))
        return target

    def load(self, kernel):
        if self.graph is not None and kernel not in self._loaded:
            raise CudaError(f"{kernel} cannot be loaded while the stream is capturing")
        self._loaded.add(kernel)

    def _launch(self, run, arguments, options):
        self.load(arguments[0].__name__)
        if self.graph is not None:
            self.graph.record(run, arguments, options)
        elif not getattr(self._local, "is_on_side_stream", False):  # there it only runs padding, and would take long
            self.counts["launches"] += 1
            with self.on_device():
                run(*arguments, **options)

    @contextlib.contextmanager
    def _device(self, where):
        self.threads.append(threading.current_thread().name)
        if self.is_watching:
            yield
            return
        with self._setting("is_watching", True), _Functions(self), _Operators(self):
            yield

    @contextlib.contextmanager
    def _capture(self, graph, **options):
        self._refuse_during_any_capture()
        self.wait(len(self.copies))
        with self._capturing, self._setting("graph", graph):
            yield

    def _refuse_during_any_capture(self):
        if self._capturing.locked():
            self.counts["clashes"] += 1
            raise CudaError("operation not permitted while a stream of this process is capturing")

    @contextlib.contextmanager
    def _setting(self, name, value):
        before = getattr(self._local, name, None)
        setattr(self._local, name, value)
        try:
            yield
        finally:
            setattr(self._local, name, before)
