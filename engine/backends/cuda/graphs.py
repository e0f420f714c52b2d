"""Forward passes as CUDA graphs, one for each bucket."""

from collections.abc import Callable, Iterable

import torch

from engine.backends.cuda.buckets import Bucket
from engine.backends.torch.device import CAPTURE_LOCK, Device


class Graphs:
    """Without a GPU, a replay calls the captured function, which reads the same fixed buffers as a graph would."""

    def __init__(self, device: Device) -> None:
        self._stream = torch.cuda.Stream(device.where) if device.is_gpu else None
        self._replays: dict[Bucket, Callable[[], object]] = {}
        self._have_run: set[Bucket] = set()

    def __len__(self) -> int:
        return len(self._replays)

    def capture(self, buckets: Iterable[Bucket], prepare: Callable[[Bucket], Callable[[], object]]) -> None:
        """`prepare` fills the buffers with a harmless step, and returns the function that runs it."""
        if self._stream is None:
            self._replays = {bucket: prepare(bucket) for bucket in buckets}
            return
        with CAPTURE_LOCK:
            pool = torch.cuda.graph_pool_handle()
            for bucket in buckets:
                run, graph = prepare(bucket), torch.cuda.CUDAGraph()
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    # Compiling a kernel cannot be captured, nor can setting up cuBLAS, which each thread does anew.
                    if bucket not in self._have_run or not self._replays:
                        run()
                        self._have_run.add(bucket)
                    # Other threads of the application may go on using CUDA meanwhile.
                    with torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
                        run()
                self._replays[bucket] = graph.replay

    def replay(self, bucket: Bucket) -> None:
        self._replays[bucket]()

    def expect_new_kernels(self) -> None:
        """Each bucket runs once more before its next capture."""
        self._have_run.clear()

    def clear(self) -> None:
        with CAPTURE_LOCK:
            self._replays.clear()
