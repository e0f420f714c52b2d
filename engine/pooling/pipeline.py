"""Reads what a sentence-transformers checkpoint does around its transformer, and refuses what we do not implement."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import ModelLoadError
from engine.models.files import MODEL_WEIGHTS, first_file, read_json, reading
from engine.models.huggingface import FileTensors
from engine.models.task import MODULES_FILE, is_cross_encoder, read_modules
from engine.pooling.head import ACTIVATIONS, POOLING_MODES, Dense, Head, LayerNorm, Step, unit_length

_TRANSFORMER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_TASKS = {"SentenceTransformer": "embed", "CrossEncoder": "rerank"}
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
# Older checkpoints have a switch for each mode, in this order.
_MODE_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_WIRING = ("module_input_name", "module_output_name")


@dataclass(frozen=True)
class Pipeline:
    task: str
    head: Head
    has_classifier: bool  # the transformer ends in its own, which gives the score
    prompts: Mapping[str, str]
    default_prompt: str
    pools_prompt: bool
    max_seq_length: int | None
    lower_case: bool


def read_pipeline(folder: Path, config: dict[str, Any], pooling: str | None) -> Pipeline:
    """`config` is the transformer's. `pooling` replaces the checkpoint's modes, or gives it one."""
    with reading(f"the sentence-transformers settings in {folder}"):
        has_modules = (folder / MODULES_FILE).is_file()
        model = _settings(folder / "config_sentence_transformers.json") if has_modules else {}
        own = _settings(first_file(folder, _TRANSFORMER_FILES)) if has_modules else {}
        if has_modules:
            task = _choose(_TASKS, "the model_type", model.get("model_type", "SentenceTransformer"))
            has_classifier = _transformer_output(own) == "logits"
            head, pools_prompt = _read_head(folder, has_classifier)
        else:
            has_classifier = is_cross_encoder(config)
            task, head, pools_prompt = "rerank" if has_classifier else "embed", Head(("cls",)), True
        if task == "rerank":
            head = _score_head(head, model, config)
        else:
            head = replace(head, modes=(pooling,) if pooling else head.modes, size=_count(model, "truncate_dim"))
        prompts = {"query": "", "document": ""} if task == "embed" else {}
        prompts |= {name: "" + (text or "") for name, text in (model.get("prompts") or {}).items()}
        default = model.get("default_prompt_name")
        return Pipeline(
            task=task,
            head=head,
            has_classifier=has_classifier,
            prompts=prompts,
            default_prompt="" if default is None else _choose(prompts, "the default_prompt_name", default),
            pools_prompt=pools_prompt,
            max_seq_length=_count(own, "max_seq_length"),
            lower_case=bool(own.get("do_lower_case")),
        )


def _transformer_output(settings: dict[str, Any]) -> str:
    # `unpad_inputs` changes only the speed.
    known = "max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"
    _refuse_others("Transformer", settings, [*known, "unpad_inputs"])
    output = _choose(_OUTPUTS, "the transformer_task", settings.get("transformer_task", "feature-extraction"))
    plain = {"method": "forward", "method_output_name": output}
    for modality, call in settings.get("modality_config", {}).items():
        if modality != "text" or call != plain:
            raise ModelLoadError(f"the modality_config {modality!r}: {call} is not supported; only plain text is")
    return output


def _read_head(folder: Path, has_classifier: bool) -> tuple[Head, bool]:
    modules = read_modules(folder)
    kinds = [_kind(module["type"]) for module in modules]
    needed = ["Transformer"] if has_classifier else ["Transformer", "Pooling"]
    for index, (kind, module) in enumerate(zip(kinds, modules, strict=True)):
        allowed = needed[index : index + 1] or [*_STEPS, "Dropout"]
        if kind not in allowed:
            raise ModelLoadError(
                f"module {index} in {folder / MODULES_FILE} is {module['type']}, which is not supported there; "
                f"it must be sentence-transformers' {' or '.join(allowed)}"
            )
    if len(kinds) < len(needed):
        raise ModelLoadError(f"{folder / MODULES_FILE} has no {needed[len(kinds)]} module")
    if Path(modules[0]["path"]) != Path():
        raise ModelLoadError(
            f"the transformer is in the subfolder {modules[0]['path']}, which is not supported; "
            "load the model with sentence-transformers, and save it again"
        )
    paths = [folder / module["path"] for module in modules]
    steps = [_STEPS[kind](path) for kind, path in zip(kinds, paths, strict=True) if kind in _STEPS]
    last = steps.pop() if steps and steps[-1] is unit_length else None
    modes, pools_prompt = (("cls",), True) if has_classifier else _pooling(paths[1])
    return Head(modes, tuple(steps), last), pools_prompt


def _kind(name: str) -> str | None:
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else None


def _score_head(head: Head, model: dict[str, Any], config: dict[str, Any]) -> Head:
    name = (
        model.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    steps = (*head.steps, head.last) if head.last else head.steps
    return Head(head.modes, steps, _activation(name), gives_score=True)


def _pooling(folder: Path) -> tuple[tuple[str, ...], bool]:
    settings = read_json(folder / "config.json")
    sizes = "embedding_dimension", "word_embedding_dimension"
    _refuse_others("Pooling", settings, [*sizes, *_MODE_SWITCHES, "pooling_mode", "include_prompt"])
    modes = settings.get("pooling_mode") or [mode for name, mode in _MODE_SWITCHES.items() if settings.get(name)]
    modes = (modes,) if isinstance(modes, str) else tuple(modes) or ("mean",)
    for mode in modes:
        _choose(POOLING_MODES, "the pooling_mode", mode)
    return modes, bool(settings.get("include_prompt", True))


def _dense(folder: Path) -> Step:
    settings, weights = read_json(folder / "config.json"), _weights(folder)
    known = "in_features", "out_features", "bias", "activation_function", "use_residual"
    _refuse_others("Dense", settings, [*known, *_WIRING])
    weight, residual = weights["linear.weight"], None
    if settings.get("use_residual"):
        residual = ACTIVATIONS["Identity"] if len(weight) == weight.shape[1] else Dense(weights["residual.weight"])
    bias = weights["linear.bias"] if settings.get("bias", True) else 0.0
    return Dense(weight, bias, _activation(settings.get("activation_function", "torch.nn.Tanh")), residual)


def _layer_norm(folder: Path) -> Step:
    weights = _weights(folder)
    return LayerNorm(weights["norm.weight"], weights["norm.bias"])


def _normalize(folder: Path) -> Step:
    _refuse_others("Normalize", _settings(folder / "config.json"), _WIRING)
    return unit_length


_STEPS = {"Dense": _dense, "LayerNorm": _layer_norm, "Normalize": _normalize}


def _activation(name: str) -> Step:
    return _choose(ACTIVATIONS, "the activation", name.rpartition(".")[2] if name.startswith("torch.nn.") else name)


def _weights(folder: Path) -> dict[str, np.ndarray]:
    if (path := first_file(folder, MODEL_WEIGHTS)) is None:
        raise ModelLoadError(f"{folder} has no weights ({', '.join(MODEL_WEIGHTS)})")
    tensors = FileTensors(path)
    return {name: tensors.read(name).float().numpy().copy() for name in tensors.names}


def _settings(path: Path | None) -> dict[str, Any]:
    return read_json(path) if path is not None and path.is_file() else {}


def _count(settings: dict[str, Any], name: str) -> int | None:
    if (value := settings.get(name)) is not None and (type(value) is not int or value < 1):
        raise ModelLoadError(f"{name} must be a positive integer; got {value!r}")
    return value


def _choose(choices: Mapping[str, Any], what: str, name: str) -> Any:
    if name not in choices:
        raise ModelLoadError(f"{what} {name!r} is not supported; it must be one of {', '.join(choices)}")
    return choices[name]


def _refuse_others(module: str, settings: dict[str, Any], known: Collection[str]) -> None:
    for name, value in settings.items():
        is_rewired = module != "Transformer" and name in _WIRING and value not in ("sentence_embedding", "scores", None)
        if is_rewired or (value and name not in known):
            raise ModelLoadError(f"the {module} module's setting {name}={value!r} is not supported")
