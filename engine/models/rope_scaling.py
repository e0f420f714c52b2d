"""How far RoPE scaling extends a model's context, and the options that change that scaling."""

from collections.abc import Mapping
from typing import Any

# By type, the settings that an override needs, and those that it may have.
_ORIGINAL = "original_max_position_embeddings"
_YARN_SETTINGS = {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
_SETTINGS: dict[str, tuple[set[str], set[str]]] = {
    "default": (set(), set()),
    "linear": ({"factor"}, set()),
    "dynamic": ({"factor"}, set()),
    "yarn": ({"factor"}, {_ORIGINAL, *_YARN_SETTINGS}),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor"}, {_ORIGINAL}),
    "longrope": ({"factor", "short_factor", "long_factor"}, {_ORIGINAL, "attention_factor"}),
}
# Linear scaling was made for models that were trained on this length at most, such as Llama 2.
_LONGEST_UNSCALED = 4096
_SCALING_SETTINGS = {"type", "rope_type"}.union(*(needed | optional for needed, optional in _SETTINGS.values()))


def global_ropes(config: Any) -> list[dict[str, Any]]:
    """The RoPE settings that bound the context. A sliding layer's own do not, as it never sees past its window."""
    rope = getattr(config, "rope_parameters", None) or {}
    if not any(isinstance(each, dict) for each in rope.values()):
        return [rope] if rope else []
    return [each for kind, each in rope.items() if isinstance(each, dict) and kind != "sliding_attention"]


def scaled_length(config: Any, stated: int) -> int:
    """The context that the scaling gives a model whose configuration states that length."""
    return min((_scaled_length(config, rope, stated) for rope in global_ropes(config)), default=stated)


def _scaled_length(config: Any, rope: dict[str, Any], stated: int) -> int:
    kind, original = rope.get("rope_type"), rope.get(_ORIGINAL) or stated
    if kind == "yarn" or (kind == "linear" and not _is_gemma3(config)):
        extends = stated >= original  # Qwen3 states a little more than its original length
    else:  # Llama 3.2's factor is 32, but it is trained for, and states, 16 times its original length
        extends = kind in ("llama3", "longrope") and stated == original
    return max(stated, int(original * (rope.get("factor") or 1))) if extends else stated


def states_scaled_length(config: Any) -> bool:
    """With linear scaling, no setting tells. Vicuna states its original length, and DeepSeek-Coder its extended one."""
    is_linear = any(rope.get("rope_type") == "linear" for rope in global_ropes(config))
    return is_linear and (_is_gemma3(config) or config.max_position_embeddings > _LONGEST_UNSCALED)


def _is_gemma3(config: Any) -> bool:
    return str(config.model_type).startswith("gemma3")


def override_scaling(config: Any, given: Mapping[str, Any]) -> None:
    """Replaces the scaling in a transformers configuration. The base and the rotated share stay unless given."""
    if not (ropes := global_ropes(config)):
        raise ValueError(f"rope_scaling cannot apply: the model type {config.model_type!r} has no RoPE settings")
    scaling = _checked(given, _rotated_size(config, ropes[0]))
    original = ropes[0].get(_ORIGINAL) or config.max_position_embeddings
    if states_scaled_length(config):
        original = int(config.max_position_embeddings / ropes[0]["factor"])
    original = scaling.pop(_ORIGINAL, original)
    if _ORIGINAL in _SETTINGS[scaling["rope_type"]][1]:
        scaling[_ORIGINAL] = original
    for rope in ropes:
        for name in _SCALING_SETTINGS:
            rope.pop(name, None)
        rope |= scaling
    # Stated so that an export has the same limit.
    config.max_position_embeddings = original
    if _ORIGINAL in scaling or states_scaled_length(config):
        config.max_position_embeddings = int(original * scaling["factor"])
    if hasattr(config, _ORIGINAL):  # as in Phi-3, where it wins over the one in the RoPE settings
        setattr(config, _ORIGINAL, original)


def _checked(given: Mapping[str, Any], rotated_size: int) -> dict[str, Any]:
    """transformers only warns of most faults."""
    scaling = dict(given)
    kind = scaling.pop("rope_type", scaling.pop("type", None))
    if not isinstance(kind, str) or kind not in _SETTINGS:
        raise ValueError(f"rope_scaling needs a rope_type of {', '.join(_SETTINGS)}; got {kind!r}")
    needed, optional = _SETTINGS[kind]
    if missing := needed - scaling.keys():
        raise ValueError(f"rope_scaling of type {kind!r} needs {min(missing)}")
    for name, value in scaling.items():
        if name not in needed | optional | {"rope_theta", _ORIGINAL}:
            raise ValueError(f"rope_scaling of type {kind!r} has no setting {name!r}")
        if name in ("short_factor", "long_factor"):
            is_valid = isinstance(value, list) and len(value) == rotated_size // 2 and all(map(_is_positive, value))
            expected = f"a list of {rotated_size // 2} numbers above 0"
        elif name == "truncate":
            is_valid, expected = isinstance(value, bool), "true or false"
        elif name == _ORIGINAL:
            is_valid, expected = type(value) is int and 2 <= value < 2**31, "a whole number of at least 2"
        elif name == "factor":
            is_valid, expected = _is_positive(value) and 1 <= value <= 1024, "a number from 1 to 1024"
        else:
            is_valid, expected = _is_positive(value), "a number above 0"
        if not is_valid:
            raise ValueError(f"{name} in rope_scaling must be {expected}; got {value!r}")
    if kind == "llama3" and scaling["high_freq_factor"] <= scaling["low_freq_factor"]:
        raise ValueError("high_freq_factor in rope_scaling must be above low_freq_factor")
    return scaling | {"rope_type": kind}


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e30


def dynamic_ropes(config: Any, length: int | None) -> list[dict[str, Any]]:
    """The settings whose frequencies would change within that length."""
    dynamic = [rope for rope in global_ropes(config) if rope.get("rope_type") == "dynamic"]
    return dynamic if dynamic and (length or 0) > config.max_position_embeddings else []


def fix_dynamic_scaling(config: Any, length: int | None) -> None:
    """Dynamic scaling raises the base with the batch's longest sequence. The base for `length` must serve all,
    or answers would depend on load, and cached keys would go stale."""
    if length is None or not (ropes := dynamic_ropes(config, length)):
        return
    for rope in ropes:
        factor, size, stated = rope.pop("factor"), _rotated_size(config, rope), config.max_position_embeddings
        if length > (limit := int(stated * factor)):
            raise ValueError(f"max_seq_len is {length}, but this model's limit is {limit}")
        rope.pop("type", None)
        rope["rope_type"] = "default"
        rope["rope_theta"] *= (factor * length / stated - (factor - 1)) ** (size / (size - 2))
    config.max_position_embeddings = length


def _rotated_size(config: Any, rope: dict[str, Any]) -> int:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(head_size * rope.get("partial_rotary_factor", 1.0))
