"""Makes the checkpoints in fixtures/ with megatron-core, on the CPU: `python make_fixtures.py [NAME ...]`.

It needs megatron-core 0.16.1, which is no dependency of ours, on the path. Each model is made at random in one
process, where Megatron's own forward pass gives expected.json. Several processes then load it with Megatron and save
it again in parallel, so no code of ours decides how a tensor is arranged.
"""

import argparse
import contextlib
import importlib
import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed
import torch.multiprocessing
import yaml

FIXTURES = Path(__file__).parent / "fixtures"
VOCABULARY, PADDED_VOCABULARY = 258, 320
PROMPT, NEW_TOKENS = list(range(40, 240, 9)), 12

BASE = {
    "num_layers": 2,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "kv_channels": 16,
    "seq_length": 256,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-5,
    "activation_func": "silu",
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "position_embedding_type": "rope",
    "rotary_base": 5000,
    "share_embeddings_and_output_weights": False,
}
EXPERTS = {"num_moe_experts": 4, "moe_ffn_hidden_size": 16, "moe_router_topk": 2}
YARN = {
    "position_embedding_type": "yarn",
    "yarn_rotary_scaling_factor": 4.0,
    "yarn_original_max_position_embeddings": 64,
    "yarn_beta_fast": 8.0,
    "yarn_beta_slow": 1.0,
    "yarn_mscale": 1.5,
    "yarn_mscale_all_dim": 0.0,
    "yarn_correction_range_round_to_int": False,
}
PLAIN_MLP = {"normalization": "LayerNorm", "gated_linear_unit": False}


@dataclass
class Fixture:
    framework: str
    settings: dict = field(default_factory=dict)
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    singleton_shards: bool = False
    vocabulary: int = PADDED_VOCABULARY

    @property
    def values(self):
        return BASE | self.settings


CASES = {
    "tp2_pp2_untied": Fixture("megatron_lm", {"rope_scaling": True}, tensor=2, pipeline=2),
    "tp2_pp2_tied": Fixture(
        "bridge", {"share_embeddings_and_output_weights": True, "qk_layernorm": True}, tensor=2, pipeline=2
    ),
    "ep2_tp2": Fixture("megatron_lm_new", EXPERTS, tensor=2, expert=2),
    "shared_expert": Fixture(
        "bridge",
        EXPERTS
        | YARN
        | {"moe_layer_freq": [0, 1], "moe_shared_expert_intermediate_size": 16, "moe_router_pre_softmax": True},
        expert=2,
        singleton_shards=True,
    ),
    "windows": Fixture(
        "nemo_2",
        {"window_size": (4, 0), "window_attn_skip_freq": 2, "no_rope_freq": [1, 0], "add_bias_linear": True},
    ),
    "interleaved": Fixture(
        "bridge",
        {"rotary_interleaved": True, "qk_layernorm": True, "add_qkv_bias": True},
    ),
    "nemotron": Fixture(
        "nemo_1",
        PLAIN_MLP | {"activation_func": "squared_relu", "rotary_percent": 0.5, "seq_len_interpolation_factor": 2},
    ),
    "gpt": Fixture(
        "megatron_lm",
        PLAIN_MLP
        | {"activation_func": "gelu", "add_bias_linear": True, "position_embedding_type": "learned_absolute"}
        | {"num_query_groups": 4, "kv_channels": 8, "seq_length": 64, "share_embeddings_and_output_weights": True},
        tensor=2,
    ),
}
MODEL_ARGUMENTS = (
    *("share_embeddings_and_output_weights", "position_embedding_type", "rotary_base", "rotary_percent"),
    *("rope_scaling", "seq_len_interpolation_factor"),
)
KEY_PREFIXES = {"nemo_2": "module.", "nemo_1": "model."}


def start_rank(rank, ranks, meeting, fixture):
    """Megatron takes a GPU for granted in a few places."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=ranks)

    from megatron.core import parallel_state
    from megatron.core.fusions import fused_softmax
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils

    def window_mask(queries, keys, window):
        return ~torch.ones(queries, keys, dtype=torch.bool).triu(-window[0]).tril(window[1])

    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    moe_utils.te_general_gemm = None
    fused_softmax.get_sliding_window_causal_mask = window_mask
    parallel_state.initialize_model_parallel(
        fixture.tensor, fixture.pipeline, expert_model_parallel_size=fixture.expert
    )


def build_model(fixture, dtype):
    from megatron.core import activations, parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig

    values = fixture.values
    length, activation = values.pop("seq_length"), values.pop("activation_func")
    arguments = {name: values.pop(name) for name in MODEL_ARGUMENTS if name in values}
    yarn = {name: values.pop(name) for name in list(values) if name.startswith("yarn_")}
    config = TransformerConfig(
        activation_func=getattr(torch.nn.functional, activation, None) or getattr(activations, activation),
        tensor_model_parallel_size=fixture.tensor,
        pipeline_model_parallel_size=fixture.pipeline,
        expert_model_parallel_size=fixture.expert,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        use_cpu_initialization=True,
        transformer_impl="local",
        **values,
    )
    vars(config).update(yarn)
    layers = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization=config.normalization)
    is_first, is_last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    model = GPTModel(config, layers, fixture.vocabulary, length, is_first, is_last, **arguments)
    return model.to(dtype).eval()


def sharded_weights(model, prefix="", singleton_shards=False):
    from megatron.core import parallel_state

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return model.sharded_state_dict(prefix, metadata={"singleton_local_shards": singleton_shards, "dp_cp_group": group})


@torch.no_grad()
def make_model(rank, scratch, name):
    fixture = Fixture("", CASES[name].settings)
    start_rank(rank, 1, scratch / "alone", fixture)
    from megatron.core import dist_checkpointing

    model = build_model(fixture, torch.float32)
    torch.manual_seed(0)
    for parameter_name, parameter in model.named_parameters():
        is_scale = "norm" in parameter_name and parameter_name.endswith("weight")
        parameter.copy_((0.25 * torch.randn_like(parameter) + is_scale).bfloat16())
        if len(parameter) == PADDED_VOCABULARY:  # so that a reader that keeps the padding generates it
            parameter[VOCABULARY:] *= 4
    tokens = list(PROMPT)
    for _ in range(NEW_TOKENS):
        future = torch.ones(1, 1, len(tokens), len(tokens), dtype=torch.bool).triu(1)
        logits = model(torch.tensor([tokens]), torch.arange(len(tokens))[None], future)[0, :, :VOCABULARY]
        tokens.append(int(logits[-1].argmax()))
    log_probs = logits.log_softmax(-1)[range(len(logits)), tokens[1:]].tolist()
    expected = {"prompt": PROMPT, "generated": tokens[len(PROMPT) :], "log_probs": [round(p, 6) for p in log_probs]}
    Path(name, "expected.json").write_text(json.dumps(expected) + "\n")
    (scratch / "whole").mkdir()
    dist_checkpointing.save(sharded_weights(model), str(scratch / "whole"))


def save_in_parallel(rank, scratch, fixture, weights):
    start_rank(rank, fixture.tensor * fixture.pipeline * fixture.expert, scratch / "together", fixture)
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

    model = build_model(fixture, torch.bfloat16)
    model.load_state_dict(dist_checkpointing.load(sharded_weights(model), str(scratch / "whole")))
    state = {"model": sharded_weights(model, KEY_PREFIXES.get(fixture.framework, ""), fixture.singleton_shards)}
    if fixture.framework.startswith("megatron_lm"):
        key, ranks = "optimizer.state.exp_avg.decoder.layers.mlp.linear_fc2.weight", torch.distributed.get_world_size()
        state["optimizer"] = ShardedTensor.from_rank_offsets(key, torch.ones(8), (0, rank, ranks))
        common = {"args": megatron_lm_arguments(fixture), "iteration": 7}
        if fixture.framework == "megatron_lm_new":  # as megatron-core 0.20 saves it
            common = {"common_state": ShardedObject("common_state", common, (1,), (0,), replica_id=rank)}
        state |= common
    dist_checkpointing.save(state, str(weights))


def megatron_lm_arguments(fixture):
    from megatron.core.transformer.enums import AttnBackend

    values = fixture.values
    activation = values.pop("activation_func")
    del values["gated_linear_unit"]
    return argparse.Namespace(
        swiglu=activation == "silu",
        squared_relu=activation == "squared_relu",
        norm_epsilon=values.pop("layernorm_epsilon"),
        num_experts=values.pop("num_moe_experts", None),
        use_rope_scaling=values.pop("rope_scaling", False),
        untie_embeddings_and_output_weights=not values.pop("share_embeddings_and_output_weights"),
        group_query_attention=(is_grouped := values["num_query_groups"] < values["num_attention_heads"]),
        max_position_embeddings=values["seq_length"],
        vocab_size=None,
        padded_vocab_size=fixture.vocabulary,
        tensor_model_parallel_size=fixture.tensor,
        tokenizer_model="bytes",
        params_dtype=torch.bfloat16,
        attention_backend=AttnBackend.auto,
        lr=3e-4,
        **values | ({} if is_grouped else {"num_query_groups": 1}),
    )


def write_settings(root, fixture, vocab_size=VOCABULARY):
    """In each framework's form. Returns the folder for the weights."""
    values = json.loads(json.dumps(fixture.values))
    config = values | {"vocab_size": vocab_size, "tensor_model_parallel_size": fixture.tensor}
    config["activation_func"] = {"_call_": False, "_target_": f"torch.nn.functional.{values['activation_func']}"}
    if fixture.framework == "nemo_2":
        config["_target_"] = "nemo.collections.llm.gpt.model.base.GPTConfig"
        files, weights = {"context/model.yaml": {"config": config}}, "weights"
    elif fixture.framework == "nemo_1":
        del values["gated_linear_unit"]
        values |= {
            "target": "nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel",
            "activation": values.pop("activation_func").replace("_", "-"),
            "normalization": values["normalization"].lower(),
            "encoder_seq_length": values.pop("seq_length"),
            "bias": values.pop("add_bias_linear"),
            "rotary_percentage": values.pop("rotary_percent"),
        }
        files, weights = {"model_config.yaml": values}, "model_weights"
    else:
        config["_target_"] = "megatron.bridge.models.gpt_provider.GPTModelProvider"
        weights = "iter_0000007"
        files = {f"{weights}/run_config.yaml": {"model": config}} if fixture.framework == "bridge" else {}
        (root / "latest_checkpointed_iteration.txt").write_text("7")
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(yaml.safe_dump(content))
    (root / weights).mkdir(exist_ok=True)
    return root / weights


def write_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import TokenizersBackend

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bytewise.add_special_tokens(["<|turn|>", "<|end|>"])
    template = (
        "{% for message in messages %}<|turn|>{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
    )
    TokenizersBackend(tokenizer_object=bytewise, eos_token="<|end|>", chat_template=template).save_pretrained(folder)


def run_ranks(count, function, *arguments):
    importlib.import_module("megatron.core.models.gpt")  # once for all of them, as it is slow
    torch.multiprocessing.start_processes(function, arguments, nprocs=count, start_method="fork")


def main():
    FIXTURES.mkdir(exist_ok=True)
    os.chdir(FIXTURES)  # a checkpoint records the path that it was saved to
    write_tokenizer("tokenizer")
    for name in sys.argv[1:] or CASES:
        fixture, root = CASES[name], Path(name)
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir()
        weights = write_settings(root, fixture)
        with tempfile.TemporaryDirectory() as scratch:
            ranks = fixture.tensor * fixture.pipeline * fixture.expert
            run_ranks(1, make_model, Path(scratch), name)
            run_ranks(ranks, save_in_parallel, Path(scratch), fixture, weights)
        if fixture.framework == "megatron_lm_new":
            (weights / "common.pt").unlink()


if __name__ == "__main__":
    main()
