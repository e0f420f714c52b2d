"""Kernels see only addresses, so their launchers check the layout first."""

import torch


def require_dense(*tensors: torch.Tensor) -> None:
    for tensor in tensors:
        if not tensor.is_contiguous():
            raise ValueError(f"a kernel needs a contiguous tensor, got {tuple(tensor.shape)} by {tensor.stride()}")


def require_shape(tensor: torch.Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"a kernel needs the shape {shape}, got {tuple(tensor.shape)}")
