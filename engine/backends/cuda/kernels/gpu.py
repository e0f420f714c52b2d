"""What the launchers need to know of a GPU."""

from typing import NamedTuple

import torch

_KB = 1024


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    shared_memory: int  # the most that one program can have

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type != "cuda":
            return INTERPRETER
        card = torch.cuda.get_device_properties(device)
        shared_memory = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return cls(10 * card.major + card.minor, card.multi_processor_count, shared_memory)

    @property
    def has_large_tiles(self) -> bool:
        return self.shared_memory >= 200 * _KB

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


INTERPRETER = Gpu(90, 2, 227 * _KB)  # few programs, since each takes its time
