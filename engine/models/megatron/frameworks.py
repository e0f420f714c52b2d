"""Reads the settings that Megatron Bridge, Megatron-LM, NeMo 2 and NeMo 1 store, into megatron-core's names."""

import json
import re
from typing import Any

import yaml

from engine.errors import ModelLoadError
from engine.models.files import reading
from engine.models.megatron.layout import Layout
from engine.models.megatron.settings import StoredSettings
from engine.models.megatron.storage import Span
from engine.models.megatron.torch_dist import Index
from engine.models.megatron.unpickling import Record

_MEGATRON_LM_NAMES = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "num_experts": "num_moe_experts",
    "use_rope_scaling": "rope_scaling",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
    "rotary_scaling_factor": "yarn_rotary_scaling_factor",
    "mscale": "yarn_mscale",
    "mscale_all_dim": "yarn_mscale_all_dim",
    "bias_gelu_fusion": "bias_activation_fusion",
}
_NEMO_1_NAMES = {
    "target": "_target_",
    "encoder_seq_length": "seq_length",
    "override_vocab_size": "vocab_size",
    "bias": "add_bias_linear",
    "qkv_bias": "add_qkv_bias",
    "rotary_percentage": "rotary_percent",
    "scale_positional_embedding": "rope_scaling",
    "scale_factor": "rope_scaling_factor",
}
_NEMO_1_NORMS = {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm", "layernorm1p": "LayerNorm"}
_NEMO_1_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu", "squared-relu": "squared_relu"}
_NEMO_1_PLAIN_LAYERS = ("te_gpt", "megatron_gpt", "megatron_gpt_full_te_layer_autocast", "decoder_block_gpt")


def read_settings(layout: Layout, index: Index) -> StoredSettings:
    root, context = layout.root, layout.root / "context"
    for source, read in (
        (root.file("run_config.yaml"), _bridge),
        (context.file("model.yaml"), _nemo_2),
        (context.file("io.json"), _nemo_2_graph),
        (root.file("model_config.yaml"), _nemo_1),
    ):
        if source is not None:
            with reading(source):
                return read(source)
    if common := index.common_state():
        source, state = common
        with reading(source):
            if arguments := (state.items if isinstance(state, Record) else state).get("args"):
                return _megatron_lm(source, arguments.state)
    raise ModelLoadError(
        f"{root} has weights but no settings: it needs run_config.yaml, context/model.yaml, model_config.yaml, "
        "or Megatron-LM's arguments in common.pt"
    )


def _bridge(source: Span) -> StoredSettings:
    run = _read_yaml(source)
    model = _section(source, run, "model")
    if run.get("peft"):
        raise ModelLoadError(f"{source} sets peft, so this holds only an adapter; merge it into its base model first")
    # Newer releases keep the layers' settings one level down.
    values = _config_values((model.pop("transformer", None) or {}) | model)
    return StoredSettings(source, values, tokenizer_name=(run.get("tokenizer") or {}).get("tokenizer_model"))


def _nemo_2(source: Span) -> StoredSettings:
    return StoredSettings(source, _config_values(_section(source, _read_yaml(source), "config")))


def _nemo_2_graph(source: Span) -> StoredSettings:
    """Early NeMo 2 wrote only Fiddle's graph of objects. It is decoded into the form that model.yaml has."""
    graph = json.loads(source.read_settings())
    decoded: dict[str, Any] = {}

    def fields(node: Any) -> dict[str, Any]:
        node = graph["objects"][node["key"]] if node["type"] == "ref" else node
        return {re.sub(r"^\w+\(\w+='?|'?\)$", "", label): item for label, item in node["items"]}

    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node["type"] == "leaf":
            return node["value"]
        if node["type"] == "pyref":
            return {"_target_": f"{node['module']}.{node['name']}"}
        if node["type"] == "ref":
            if node["key"] not in decoded:
                decoded[node["key"]] = decode(graph["objects"][node["key"]])
            return decoded[node["key"]]
        values = {name: decode(item) for name, item in fields(node).items()}
        if node["type"]["name"] in ("list", "tuple"):
            return list(values.values())
        metadata = decode(node["metadata"])
        return values | (metadata.get("fn_or_cls", {}) if isinstance(metadata, dict) else {})

    root = fields(graph["root"])
    model = fields(root["model"]) if "model" in root else root
    return StoredSettings(source, _config_values(decode(model["config"])))


def _config_values(config: dict[str, Any]) -> dict[str, Any]:
    """From one of Bridge's or NeMo 2's configuration classes."""
    values = dict(config)
    if isinstance(activation := values.get("activation_func"), dict):
        # Arguments bound to the function change it, so they are settings too.
        values |= {f"activation_func.{name}": value for name, value in activation.items() if not name.startswith("_")}
        activation = activation.get("_target_")
    if isinstance(activation, str):
        values["activation_func"] = activation.rpartition(".")[2]
    if "old_context_len" in values:  # Llama 3.1's own class, which always scales
        factor = values.get("rope_scaling_factor")
        values |= {"rope_scaling": True, "rope_scaling_factor": values.pop("scale_factor", factor)}
    return values


def _megatron_lm(source: Span, arguments: dict[str, Any]) -> StoredSettings:
    values = _renamed(arguments, _MEGATRON_LM_NAMES)
    flags = {"swiglu": "silu", "quick_geglu": "quick_gelu", "squared_relu": "squared_relu"}
    chosen = [function for flag, function in flags.items() if values.pop(flag, False)]
    values["activation_func"] = chosen[0] if chosen else "openai_gelu" if values.get("openai_gelu") else "gelu"
    values["gated_linear_unit"] = values["activation_func"] in ("silu", "quick_gelu")
    values["share_embeddings_and_output_weights"] = not values.pop("untie_embeddings_and_output_weights", False)
    if not values.pop("group_query_attention", False):  # num_query_groups is then left at 1
        values["num_query_groups"] = None
    if values.pop("use_rotary_position_embeddings", False):
        values["position_embedding_type"] = "rope"
    if (spec := values.get("spec")) and spec != ["local"]:
        values["transformer_layer_spec"] = {"_target_": ".".join(spec)}
    return StoredSettings(source, values, is_whole_run=True, tokenizer_name=values.get("tokenizer_model"))


def _nemo_1(source: Span) -> StoredSettings:
    values = _renamed(_read_yaml(source), _NEMO_1_NAMES)
    values |= values.pop("mcore_customization_config", None) or {}
    values.pop("max_position_embeddings", None)  # NeMo builds the model from encoder_seq_length
    norm, activation = str(values.get("normalization", "layernorm")).lower(), str(values.pop("activation", "gelu"))
    values["normalization"] = _NEMO_1_NORMS.get(norm, norm)
    if norm == "layernorm1p":
        values["layernorm_zero_centered_gamma"] = True
    values["gated_linear_unit"] = activation.endswith("glu")
    activation = _NEMO_1_ACTIVATIONS.get(activation.removeprefix("fast-"), activation)
    values["activation_func"] = "openai_gelu" if activation == "gelu" and values.get("openai_gelu") else activation
    values.setdefault("bias_activation_fusion", True)
    if (layers := values.get("name")) and layers not in _NEMO_1_PLAIN_LAYERS:
        values["transformer_layer_spec"] = {"_target_": layers}
    if (values.pop("peft", None) or {}).get("peft_scheme") not in (None, "none"):
        raise ModelLoadError(f"{source} sets peft, so this holds only an adapter; merge it into its base model first")
    return StoredSettings(source, values, is_whole_run=True, tokenizer_name=(values.get("tokenizer") or {}).get("type"))


def _renamed(values: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in values.items() if value is not None}


def _section(source: Span, document: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section := document.get(name), dict):
        raise ModelLoadError(f"{source} has no section named {name}")
    return section


def _read_yaml(source: Span) -> dict[str, Any]:
    try:
        document = yaml.safe_load(source.read_settings())
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ModelLoadError(f"cannot load {source}{line}: {error.problem}") from error
    if not isinstance(document, dict):
        raise ModelLoadError(f"cannot load {source}: it is not a YAML mapping")
    return document
