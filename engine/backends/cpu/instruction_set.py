"""Chooses the kernels to run, and checks them before they are trusted."""

import logging
import os

import numpy as np

from engine.backends.cpu import _native  # type: ignore[attr-defined]

logger = logging.getLogger(__name__)

SETTING = "TIDELOOP_CPU_ISA"
STORED_FORMATS = ("float8", "float4", "w4a16")  # which only a checkpoint's own levels can fill


def choose_instruction_set() -> str:
    """The fastest one that this processor runs correctly, unless the setting forces one."""
    available: list[str] = _native.instruction_sets()
    if forced := os.environ.get(SETTING):
        if forced not in available:
            raise ValueError(f"{SETTING} is {forced!r}, but this processor runs only {', '.join(available)}")
        if not agrees_with_portable(forced):
            raise ValueError(f"{SETTING} is {forced!r}, but those kernels give wrong results here")
        return forced
    for name in available[: available.index("portable")]:
        if agrees_with_portable(name):
            return name
        logger.warning("THE %s KERNELS GIVE WRONG RESULTS ON THIS PROCESSOR, so slower ones are used", name)
    return "portable"


def agrees_with_portable(name: str) -> bool:
    # Small integers, which the float formats multiply exactly. The others round them alike on every path.
    random = np.random.default_rng(0)
    weights = random.integers(-8, 9, (45, 150)).astype(np.float32)
    inputs = random.integers(-8, 9, (13, 150)).astype(np.float32)
    floats = _native.Linear(_native.Format.float32, weights.view(np.uint8), None)
    levels, scales = random.integers(256, size=weights.shape, dtype=np.uint8), np.full((45, 5), 0.25, np.float32)
    for weight_format in _native.Format:
        is_stored = weight_format.name in STORED_FORMATS
        linear = _native.Linear(weight_format, levels, None, 32, scales, None, None) if is_stored else floats
        products = np.zeros((2, len(inputs), len(weights)), np.float32)
        for instruction_set, out in zip((name, "portable"), products, strict=True):
            _native.multiply(_native.Machine(instruction_set, 1), weight_format, linear, inputs, out)
        if not np.allclose(products[0], products[1], rtol=0, atol=0.01):
            return False
    return True
