"""Which models the launcher's flags ask for, and the names that each gets."""

import argparse
from collections.abc import Sequence

from deploy.cli.arguments import ArgumentParser, name_and_value
from deploy.settings import NO_ADAPTER

DEFAULT_NAME = "llm"
# What a model's name gets added to it in Triton. Known here, so that a clash is found before anything loads.
TRITON_SUFFIXES = ("", "_nemo", "_stream", "_vllm", "_generate")
_SOURCE_FLAGS = ("model", "hf_model_id_path", "megatron_checkpoint", "model_path_id", "positional_model")


def add_several_models_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("several models").add_argument
    add(
        "--add_model",
        type=name_and_value,
        metavar="NAME=MODEL",
        help="serve this model too; the flags after it are its own, up to the next --add_model. Those before the "
        "first belong to MODEL, or without MODEL to every model",
    )
    add("--config", metavar="FILE", help="a YAML file of flags, with each model's own under `models`")


def split_by_model(words: Sequence[str]) -> list[list[str]]:
    """The words before the first `--add_model`, and then those from each."""
    sections: list[list[str]] = [[]]
    for word in words:
        if word.partition("=")[0] in ("--add_model", "--add-model"):
            sections.append([])
        sections[-1].append(word)
    return sections


def sources(flags: argparse.Namespace) -> list[str]:
    """Each program has its own flag for the checkpoint."""
    given = [getattr(flags, name) for name in _SOURCE_FLAGS] + [flags.add_model and flags.add_model[1]]
    return list(dict.fromkeys(source for source in given if source is not None))


def forget_sources(flags: argparse.Namespace) -> None:
    vars(flags).update(dict.fromkeys(_SOURCE_FLAGS))


def chosen_source(flags: argparse.Namespace) -> str:
    if not (given := sources(flags)):
        raise ValueError("give a model: as the first argument, as --hf_model_id_path or as --megatron_checkpoint")
    if len(given) > 1:
        raise ValueError(f"{' and '.join(map(repr, given))} were given; serve each further model with --add_model")
    return given[0]


def models_of(flags: argparse.Namespace) -> list[argparse.Namespace]:
    """The flags of each model, in order."""
    return [flags] * (flags.hf_model_id_path is not None) + flags.added_models


def triton_names(model: argparse.Namespace) -> list[str]:
    return [model.triton_model_name + suffix for suffix in TRITON_SUFFIXES]


def name_models(models: Sequence[argparse.Namespace]) -> None:
    """Sets each one's `openai_names`. Raises `ValueError` if a name would stand for two things."""
    labels = [model.triton_model_name for model in models]
    for label in labels:
        if labels.count(label) > 1:
            raise ValueError(f"two models are called {label}")
    chosen = [[*model.served_model_name, model.triton_model_name] for model in models]
    _refuse_shared(labels, chosen)
    _refuse_shared(labels, list(map(triton_names, models)))
    taken = {name for names in chosen for name in names}
    for adapter in (name for model in models for name in model.lora_adapters or ()):
        if adapter in {*taken, NO_ADAPTER, *(model.hf_model_id_path for model in models)}:
            raise ValueError(f"an adapter cannot be called {adapter}, as that name already means something else")
        taken.add(adapter)
    for model, names in zip(models, chosen, strict=True):
        # One checkpoint may be served twice, and its path then means the first.
        path = [*{model.hf_model_id_path} - taken]
        # `serve MODEL` lists it first, as vLLM does: clients such as guidellm load the first name's tokenizer.
        is_unnamed = model.positional_model is not None and names == [DEFAULT_NAME]
        model.openai_names = path + names if is_unnamed else names + path
        taken.add(model.hf_model_id_path)


def _refuse_shared(labels: Sequence[str], names_of_each: Sequence[Sequence[str]]) -> None:
    owners: dict[str, str] = {}
    for label, names in zip(labels, names_of_each, strict=True):
        for name in names:
            if owners.setdefault(name, label) != label:
                raise ValueError(f"the models {owners[name]} and {label} would both have the name {name}")
