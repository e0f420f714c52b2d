"""Several answers to one prompt."""

import copy

from engine.params import SamplingParams


def params_per_sample(params: SamplingParams, count: int) -> list[SamplingParams]:
    """Sample `i` gets the seed plus `i`, as under one seed all would be the same. Copies are not checked again."""
    if params.seed is None:
        return [params] * count
    samples = [params, *(copy.copy(params) for _ in range(1, count))]
    for offset in range(1, count):
        object.__setattr__(samples[offset], "seed", (params.seed + offset) % 2**64)
    return samples
