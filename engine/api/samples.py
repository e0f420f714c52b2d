"""Several answers to one prompt."""

from engine.params import SamplingParams, with_changes


def params_per_sample(params: SamplingParams, count: int) -> list[SamplingParams]:
    """Sample `i` gets the seed plus `i`, as under one seed all would be the same. The rest is shared."""
    if params.seed is None:
        return [params] * count
    return [params, *(with_changes(params, seed=(params.seed + offset) % 2**64) for offset in range(1, count))]
