"""Writes samples.safetensors: a small matrix in each format, packed and dequantized by its maker's library.

It needs autoawq (0.2.9), gptqmodel (7.7.0) and compressed-tensors (0.21.0), which the tests themselves do not.
"""

import importlib.util
import json
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

SAMPLES = Path(__file__).with_name("samples.safetensors")


def layer(outputs, inputs):
    """Its groups lie to both sides of zero, so that zero points reach both ends of their range."""
    linear = torch.nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
    linear.weight += 0.08 * torch.randn(outputs, 1)
    return linear


def awq(linear, group_size):
    # The package's own __init__ imports model classes that transformers no longer has.
    if "awq" not in sys.modules:
        sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    groups = linear.weight.unflatten(1, (-1, group_size))
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scales = ((high - low) / 14).half().float()
    zeros = (-low / scales).ceil()
    packed = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size).T
    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return settings, packed.state_dict(), weight


def gptq(linear, **options):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import QuantizeConfig
    from gptqmodel.quantization.quantizer import Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config, (outputs, inputs) = QuantizeConfig(offload_to_disk=False, **options), linear.weight.shape
    size = inputs if config.group_size < 0 else config.group_size
    groups = (torch.randperm(inputs) if config.desc_act else torch.arange(inputs)) // size
    quantizer, scales, zeros = Quantizer(config), [], []
    quantizer.configure(perchannel=True)
    for own in (groups == group for group in groups.unique()):
        quantizer.find_params(linear.weight[:, own], weight=True)
        linear.weight[:, own] = quantizer.quantize(linear.weight[:, own])
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    packed = TorchLinear(config.bits, config.group_size, config.sym, config.desc_act, inputs, outputs)
    packed.pack_original(linear, torch.cat(scales, 1), torch.cat(zeros, 1), groups.int())
    packed.post_init()
    packed.scales = packed.scales.float()
    weight = packed.dequantize_weight().T.clone()
    if config.format == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, config)
    tensors = {name: getattr(packed, name) for name in ("qweight", "qzeros", "g_idx")}
    return config.to_dict() | {"meta": {}}, tensors | {"scales": packed.scales.half()}, weight


def observe(module):
    """Sets each scale from the least and greatest weight that it covers."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, settings = module.weight.data, module.quantization_scheme.weights
    block = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": settings.block_structure}
    block = tuple(block.get(settings.strategy, (1, settings.group_size)))
    high, low = (s * torch.nn.functional.max_pool2d(s * weight[None], block, ceil_mode=True)[0] for s in (1, -1))
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.data = generate_gparam(low.min(), high.max())
    scales, zeros = calculate_qparams(low, high, settings, overall)
    module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
    module.weight_zero_point.data.copy_(zeros.view_as(module.weight_zero_point))


def compress(model, preset, ignore=(), **weights):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | weights)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            observe(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def compressed_tensors(linear, preset, **weights):
    compressor = compress(model := torch.nn.Sequential(linear), preset, **weights)
    tensors = {name: tensor.clone() for name, tensor in linear.state_dict().items() if name.startswith("weight")}
    settings = compressor.quantization_config.model_dump(mode="json")
    compressor.decompress_model(model)
    return settings, tensors, linear.weight.data


def fp8(linear, **options):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = types.SimpleNamespace(quantization_config=FineGrainedFP8Config(**options))
    stored = Fp8Quantize(quantizer).convert({"layer.weight": linear.weight.data})
    tensors = {name.removeprefix("layer."): tensor for name, tensor in stored.items()}
    weight = Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)
    return quantizer.quantization_config.to_dict(), tensors, weight


def main():
    torch.manual_seed(0)
    samples = {
        "awq": awq(layer(32, 64), 32),
        "gptq-symmetric": gptq(layer(32, 32), bits=4, group_size=-1, sym=True),
        "gptq-act-order": gptq(layer(32, 64), bits=4, group_size=16, sym=False, desc_act=True),
        "gptq-v2": gptq(layer(32, 32), bits=4, group_size=16, sym=False, format="gptq_v2"),
        **{f"gptq-{bits}-bits": gptq(layer(32, 32), bits=bits, group_size=16, sym=False) for bits in (2, 3, 8)},
        "fp8-tensor": fp8(layer(8, 32), weight_block_size=None, activation_scheme="static"),
        "fp8-block": fp8(layer(8, 32), weight_block_size=(4, 16)),
        "fp8-exponent-scales": fp8(layer(8, 32), weight_block_size=(4, 16), scale_fmt="ue8m0"),
    }
    for name, preset, weights in (
        ("w4a16", "W4A16", {"group_size": 32}),
        ("w4a16-zeros", "W4A16_ASYM", {"group_size": 16}),
        ("w3a16", "W3A16", {"group_size": 32}),
        ("w8a16", "W8A16", {"strategy": "channel", "group_size": None}),
        ("w8a8", "W8A8", {}),
        ("w8a8-zeros", "W8A8", {"symmetric": False}),
        ("fp8-tensor", "FP8", {}),
        ("fp8-channel", "FP8_DYNAMIC", {}),
        ("fp8-block", "FP8_BLOCK", {"block_structure": [4, 48]}),
        ("mxfp8", "MXFP8A16", {}),
        ("mxfp4", "MXFP4A16", {}),
        ("nvfp4", "NVFP4A16", {}),
    ):
        samples[f"compressed-{name}"] = compressed_tensors(layer(10, 64), preset, **weights)
    tensors = {
        f"{name}.{part}": tensor.contiguous()
        for name, (_, stored, weight) in samples.items()
        for part, tensor in (stored | {"expected": weight}).items()
    }
    save_file(tensors, SAMPLES, {name: json.dumps(settings) for name, (settings, *_) in samples.items()})


if __name__ == "__main__":
    main()
