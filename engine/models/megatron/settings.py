"""A model's settings under megatron-core's names, and the refusal of those that we do not implement."""

import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from engine.errors import ModelLoadError
from engine.models.megatron.storage import Span

MAX_LAYERS = 4096

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_LayerPattern = PositiveInt | list[Literal[0, 1]]


class Settings(BaseModel):
    """The settings that are implemented, with Megatron's defaults."""

    num_layers: int = Field(gt=0, le=MAX_LAYERS)
    hidden_size: PositiveInt
    num_attention_heads: PositiveInt
    seq_length: PositiveInt
    max_position_embeddings: int = 0
    ffn_hidden_size: int = 0  # a size of 0 follows from the others
    num_query_groups: int = 0
    kv_channels: int = 0
    vocab_size: int = Field(0, ge=0)
    make_vocab_size_divisible_by: PositiveInt = 128
    tensor_model_parallel_size: PositiveInt = 1
    share_embeddings_and_output_weights: bool = True

    normalization: Literal["RMSNorm", "LayerNorm"] = "LayerNorm"
    layernorm_epsilon: _Positive = 1e-5
    layernorm_zero_centered_gamma: bool = False
    activation_func: Literal["silu", "gelu", "fast_gelu", "openai_gelu", "quick_gelu", "relu", "squared_relu"]
    bias_activation_fusion: bool = False
    use_te_activation_func: bool = False
    gated_linear_unit: bool = False
    add_bias_linear: bool = True
    add_qkv_bias: bool = False
    qk_layernorm: bool = False
    softmax_scale: _Positive | None = None
    window_size: tuple[int, int] | None = None
    window_attn_skip_freq: _LayerPattern | None = None

    position_embedding_type: Literal["rope", "yarn", "learned_absolute"] = "learned_absolute"
    rotary_base: _Positive = 10000.0
    rotary_percent: float = Field(1.0, gt=0, le=1)
    rotary_interleaved: bool = False
    no_rope_freq: _LayerPattern | Literal[0] = 0
    seq_len_interpolation_factor: _Positive = 1.0
    rope_scaling: bool = False
    rope_scaling_factor: _Positive = 8.0
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    old_context_len: PositiveInt = 8192
    yarn_rotary_scaling_factor: _Positive = 1.0
    yarn_original_max_position_embeddings: PositiveInt = 4096
    yarn_beta_fast: _Positive = 32.0
    yarn_beta_slow: _Positive = 1.0
    yarn_mscale: float | None = None
    yarn_mscale_all_dim: float | None = None
    yarn_correction_range_round_to_int: bool = True

    num_moe_experts: int = Field(0, ge=0)
    moe_ffn_hidden_size: int = 0
    moe_layer_freq: _LayerPattern = 1
    moe_router_topk: PositiveInt = 2
    moe_router_pre_softmax: bool = False
    moe_shared_expert_intermediate_size: int = 0
    moe_shared_expert_gate: bool = False

    def model_post_init(self, context: Any) -> None:
        self.ffn_hidden_size = self.ffn_hidden_size or 4 * self.hidden_size
        self.moe_ffn_hidden_size = self.moe_ffn_hidden_size or self.ffn_hidden_size
        self.num_query_groups = self.num_query_groups or self.num_attention_heads
        self.kv_channels = self.kv_channels or self.hidden_size // self.num_attention_heads
        if self.num_attention_heads % self.num_query_groups:
            raise ValueError("num_attention_heads must be a multiple of num_query_groups")
        if 0 < self.num_moe_experts < self.moe_router_topk:
            raise ValueError("moe_router_topk must not be above num_moe_experts")
        for name in ("window_attn_skip_freq", "no_rope_freq", "moe_layer_freq"):
            if isinstance(pattern := getattr(self, name), list) and len(pattern) != self.num_layers:
                raise ValueError(f"{name} must have one entry for each of the {self.num_layers} layers")

    def windowed_layers(self) -> list[bool]:
        pattern = self.window_attn_skip_freq
        if self.window_size is None or self.window_size[0] < 0:
            return [False] * self.num_layers
        if isinstance(pattern, list):
            return list(map(bool, pattern))
        return [pattern is None or (layer + 1) % pattern != 0 for layer in range(self.num_layers)]

    def rotated_layers(self) -> list[bool]:
        if isinstance(pattern := self.no_rope_freq, list):
            return [not skipped for skipped in pattern]
        return [not pattern or (layer + 1) % pattern != 0 for layer in range(self.num_layers)]

    def expert_layers(self) -> list[bool]:
        if not self.num_moe_experts:
            return [False] * self.num_layers
        if isinstance(pattern := self.moe_layer_freq, list):
            return list(map(bool, pattern))
        return [layer % pattern == 0 for layer in range(self.num_layers)]


# Settings that are implemented for these values only. Any other setting is off when it is empty, false or zero.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "softmax_type": ("vanilla",),
    "rope_type": ("rope",),
    "rotary_scaling_factor": (1,),
    "mup_embedding_mult": (1,),
    "mup_output_mult": (1,),
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_scaling_factor": (1,),
    "moe_router_load_balancing_type": ("none", "aux_loss", "seq_aux_loss", "global_aux_loss"),
    "transformer_block_type": ("pre_ln",),
    "normalize_attention_scores": (True,),
    "attention_type": ("multihead",),
}
_ON_AT_ZERO = (
    *("normalize_attention_scores", "mup_embedding_mult", "mup_output_mult"),
    *("activation_func_clamp_value", "moe_expert_capacity_factor"),
)

# Settings that cannot change what the trained model computes, beyond rounding.
_WITHOUT_EFFECT = " ".join(
    [
        # How it was trained.
        "*dropout* *init_method* init_model_* perform_initialization *loss* *cross_entropy* *grad*",
        "*_step_fn *_sync_func *weight_decay* *activation_checkpoints *_wrap_hooks extra_checkpoint_metadata",
        "finalize_* *recompute* *offload* activations_checkpoint_* checkpoint_activations distribute_saved_*",
        "apply_wd_* qk_clip* *jitter* moe_router_bias_update_rate moe_router_skip_muon moe_use_upcycling",
        "moe_upcycling_* moe_routing_trace_* moe_enable_routing_replay freeze_* *mtp* *attention_mask*",
        "reset_position_ids *_per_sample *pack* variable_seq_lengths num_microbatches_* microbatch_* test_mode",
        "deterministic_mode timers barrier_* *_logg* log_* save_* logits_save_* logits_load_* hf_model_*",
        "generation_config should_pad_vocab het*ous_dist_checkpoint",
        # How it was spread over GPUs.
        "*_parallel *_parallel_size* *model_parallel_* tensor_parallel_* expert_tensor_parallel_* parallel_output",
        "standalone_embedding_stage",
        "*pipeline* *overlap* tp_* *cp_* *gtp_* *p2p* *nccl* *comm_* symmetric_ar_type *scatter*",
        "*dispatch* moe_combine_* moe_*deepep* moe_hybridep_* moe_ep_* moe_extended_tp moe_pad* moe_*padding*",
        "moe_paged_* moe_token_drop_policy moe_virtual_expert_load_balance",
        # Its precision and kernels.
        "*fp4* *fp8* *fp16* *bf16* *fp32* *dtype *autocast* apply_query_key_layer_scaling *_fusion* *fuse*",
        "*_backend* *_impl *cuda_graph* *grouped* *flash* *kitchen* use_te_* use_transformer_engine_*",
        "use_cpu_initialization *inference* batch_invariant_* persist_layer_norm no_persist_layer_norm",
        "memory_efficient_layer_norm mlp_chunks_* disable_parameter_transpose_cache",
        # Details of a feature that another setting turns on, and that is refused under that name.
        "*mamba_* linear_* gdn_* gdp_* dsa_* csa_* mhc_* mup_* moe_router_qb_* moe_router_quantile_* dino_*",
        "relative_attention_* q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim hybrid_*_ratio bert_* retro_*_*",
    ]
).split()

# Among a whole run's arguments, these words mark the ones that describe the model.
_MODEL_WORDS = re.compile(
    r"(^|_)(attn|attention|softmax|\w*softcap\w*|(layer|rms)?norm|rope|rotary|yarn|alibi|qk|moe|experts?|\w*glu"
    r"|activation|residual|embedding|logit|mup|mhc|hybrid|heterogeneous|latent|window|multiplier|modelopt|peft"
    r"|logits|clip_qkv|scale_emb|scale_depth)(_|$)"
)
_NOT_OF_THE_MODEL = ("loss_scale_window", "embedding_path", "add_position_embedding", "embedding_min_norm")

# Classes that add nothing to Megatron's GPT model but settings. Others, such as Gemma's, change it in code.
_PLAIN_MODEL = re.compile(
    r"(GPT|BridgeGPT|(Code)?Llama(2|3|31|32)?|Qwen(2|25|3|3MoE)|Mistral(NeMo|Small3)?|Mixtral|Nemotron[34]?|Phi3)"
    r"(ModelProvider|ModelConfig|Config)(\d\w*|Mini)?|MegatronGPT(SFT)?Model"
)
_PLAIN_LAYER_PARTS = (
    *("megatron.core.", "megatron.bridge.models.gpt_", "megatron.bridge.models.gpt.", "megatron.training.models.gpt."),
    *("nemo.collections.llm.gpt.model.base.", "transformer_engine.", "torch.", "apex."),
)


@dataclass(frozen=True)
class StoredSettings:
    source: Span
    values: dict[str, Any]
    is_whole_run: bool = False  # the values also describe the data, the optimizer and so on
    tokenizer_name: str | None = None

    def validate(self) -> Settings:
        values = {str(name): value for name, value in self.values.items() if value is not None}
        if refused := next(self._unimplemented(values), None):
            raise self.refusal(refused)
        try:
            return Settings.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
        name = problem["loc"][0] if problem["loc"] else None
        if problem["type"] == "missing":
            raise ModelLoadError(f"{self.source} lacks the setting {name}")
        setting = f"{name}={reprlib.repr(values[str(name)])}" if name else "its settings"
        raise ModelLoadError(f"cannot use {setting} in {self.source}: {problem['msg']}")

    def refusal(self, setting: str) -> ModelLoadError:
        return ModelLoadError(f"{self.source} sets {setting}, which is not implemented")

    def _unimplemented(self, values: dict[str, Any]) -> Iterator[str]:
        model_class = str(values.pop("_target_", "GPTConfig"))
        if not _PLAIN_MODEL.fullmatch(model_class.rpartition(".")[2]):
            yield f"the model class {model_class!r}"
        spec = values.pop("transformer_layer_spec", None)
        for part in _mappings({"_target_": spec} if isinstance(spec, str) else spec):
            target = str(part.get("_target_", _PLAIN_LAYER_PARTS[0]))
            if not target.startswith(_PLAIN_LAYER_PARTS) or target.endswith(".L2Norm"):  # it has no tensor to notice
                yield f"transformer_layer_spec with {target!r}"
            if target.endswith(".AttnMaskType") and part.get("_name_") in ("no_mask", "padding"):
                yield f"attn_mask_type={part['_name_']!r}"
        for name, value in values.items():
            is_on = value or name in _ON_AT_ZERO
            if is_on and name not in Settings.model_fields and not self._is_harmless(name, value):
                yield f"{name}={reprlib.repr(value)}"

    def _is_harmless(self, name: str, value: Any) -> bool:
        if name in _NEUTRAL_VALUES:
            return all(item in _NEUTRAL_VALUES[name] for item in (value if isinstance(value, list) else [value]))
        if self.is_whole_run and (name in _NOT_OF_THE_MODEL or not _MODEL_WORDS.search(name)):
            return True
        return name.startswith("_") or any(fnmatchcase(name, pattern) for pattern in _WITHOUT_EFFECT)


def _mappings(tree: Any) -> Iterator[dict[Any, Any]]:
    """Each once, as YAML's aliases can make cycles."""
    pending, seen = [tree], set()
    while pending:
        node = pending.pop()
        if isinstance(node, dict | list) and id(node) not in seen:
            seen.add(id(node))
            pending.extend(node.values() if isinstance(node, dict) else node)
            if isinstance(node, dict):
                yield node
