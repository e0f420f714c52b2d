"""Decode steps as CUDA graphs, one for each bucket of batch sizes."""

from collections.abc import Callable

import torch

from engine.backends.torch.device import Device

LARGEST_BUCKET = 512  # a larger step takes so long that its launches no longer matter


def bucket_sizes(max_batch_size: int) -> list[int]:
    largest = min(max_batch_size, LARGEST_BUCKET)
    return [size for size in (1, 2, 4, *range(8, 64, 8), *range(64, largest, 32)) if size < largest] + [largest]


class DecodeGraphs:
    """Without a GPU, a replay calls the captured function, which reads the same fixed buffers as a graph would."""

    def __init__(self, device: Device) -> None:
        self._stream = torch.cuda.Stream(device.where) if device.is_gpu else None
        self._replays: dict[int, Callable[[], object]] = {}

    def capture(self, sizes: list[int], prepare: Callable[[int], Callable[[], object]]) -> None:
        """`prepare(size)` fills the buffers with a harmless step, and returns the function that runs it."""
        pool = None if self._stream is None else torch.cuda.graph_pool_handle()
        for size in sorted(sizes, reverse=True):  # the smaller ones then fit in the memory of the largest
            run = prepare(size)
            if self._stream is None:
                self._replays[size] = run
                continue
            graph = torch.cuda.CUDAGraph()
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                run()  # compiling a kernel and setting up cuBLAS cannot be captured
                # Other threads of the application may go on using CUDA meanwhile.
                with torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
                    run()
            self._replays[size] = graph.replay

    def bucket_for(self, batch_size: int) -> int | None:
        return min((size for size in self._replays if size >= batch_size), default=None)

    def replay(self, bucket: int) -> None:
        self._replays[bucket]()

    def clear(self) -> None:
        self._replays.clear()
