"""How several models share the machine: what a model asks for it gets, and the others split the rest evenly."""

import argparse
from collections import defaultdict
from collections.abc import Sequence

from deploy.cli.engine_flags import engine_options
from deploy.errors import ServerError
from engine import host
from engine.backends.select import choose_device
from engine.config import EngineConfig

_ONE_MODEL = EngineConfig()
_LEAST_SHARE = 0.01


def share_machine(models: Sequence[argparse.Namespace]) -> None:
    """Fills in the flags for threads and memory, for loading in this order. Raises `ServerError`."""
    on_cpu, on_gpus = [], []
    for model in models:
        try:
            config = EngineConfig(**engine_options(model))
            device = choose_device(config)
        except ValueError:
            continue  # loading it will say why
        if config.ray_address is not None:
            continue
        if device.type == "cpu":
            on_cpu.append(model)
        else:
            first, count = device.index or 0, config.data_parallel_size * config.tensor_parallel_size
            on_gpus.append((model, range(first, first + count)))
    share_cores(on_cpu, host.usable_cores())
    share_host_memory(on_cpu)
    share_gpus(on_gpus)


def share_cores(models: Sequence[argparse.Namespace], cores: int) -> None:
    """`num_threads` counts for each replica. Cores that do not divide evenly go to the first models."""
    others = [model for model in models if model.num_threads is None]
    asked = sum((model.num_threads or 0) * (model.data_parallel_size or 1) for model in models)
    for index, model in enumerate(others):
        each, spare = divmod(cores - asked, len(others))
        model.num_threads = max(1, (each + (index < spare)) // (model.data_parallel_size or 1))


def share_host_memory(models: Sequence[argparse.Namespace]) -> None:
    growing = [model for model in models if model.kv_cache_bytes is None]
    shares = [model.kv_cache_memory_share for model in growing]
    rest = _even_share(shares, _ONE_MODEL.kv_cache_memory_share, "--kv_cache_memory_share")
    for model in growing:
        model.kv_cache_memory_share = model.kv_cache_memory_share or rest


def share_gpus(models: Sequence[tuple[argparse.Namespace, range]]) -> None:
    """A share is of the memory that was free at the start, but an engine takes its share of what is free by then."""
    asked = defaultdict(list)
    for model, gpus in models:
        for gpu in gpus:
            asked[gpu].append(model.gpu_memory_utilization)
    whole = _ONE_MODEL.gpu_memory_utilization
    rest = {gpu: _even_share(each, whole, f"--gpu_memory_utilization on cuda:{gpu}") for gpu, each in asked.items()}
    left = dict.fromkeys(asked, 1.0)
    for model, gpus in models:
        share = model.gpu_memory_utilization or min(rest[gpu] for gpu in gpus)
        model.gpu_memory_utilization = min(1.0, share / max(left[gpu] for gpu in gpus))
        for gpu in gpus:
            left[gpu] -= share


def _even_share(asked: Sequence[float | None], whole: float, flag: str) -> float:
    """For each that asks for none."""
    total, others = round(sum(filter(None, asked)), 9), asked.count(None)
    if total > 1:
        raise ServerError(f"the models' {flag} add up to {total:g}, which is more than 1")
    if others and (whole - total) / others < _LEAST_SHARE:
        raise ServerError(f"the models' {flag} add up to {total:g} of {whole:g}; set it for the other models too")
    return (whole - total) / max(1, others)
