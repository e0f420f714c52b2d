import os

import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
# The interpreter's matrix product is wrong for bfloat16.
DTYPES = [torch.float32, torch.float16] if INTERPRETED else [torch.float32, torch.float16, torch.bfloat16]


def assert_close(actual, expected):
    tolerance = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}[actual.dtype]
    torch.testing.assert_close(actual.cpu().float(), expected.cpu().float(), atol=tolerance, rtol=tolerance)
