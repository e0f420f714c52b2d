"""Reads the matrices of a Hugging Face checkpoint that has a `quantization_config`."""

from typing import Any

from engine.errors import ModelLoadError
from engine.models.checkpoint import Checkpoint
from engine.models.files import reading
from engine.models.huggingface import MemoryReader
from engine.models.quantized.compressed_tensors import CompressedTensors
from engine.models.quantized.floats import Fp8, Mxfp4
from engine.models.quantized.packed import Awq, Gptq
from engine.models.quantized.scheme import Scheme, UnsupportedSchemeError
from engine.models.reader import Tensors

_SCHEMES: dict[str, type[Scheme]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}
_QUANTIZED_PARTS = (".qweight", ".weight_scale", ".weight_scale_inv", "_proj_blocks")


def quantization_settings(checkpoint: Checkpoint) -> Any:
    """None if it has none. The second name is from early versions of compressed-tensors."""
    configs = checkpoint.model_config, checkpoint.text_config
    stated = (getattr(each, name, None) for name in ("quantization_config", "compression_config") for each in configs)
    return next(filter(None, stated), None)


def stored_tensors(checkpoint: Checkpoint) -> Tensors:
    """As `read_linear` takes them. Raises `UnsupportedSchemeError` with what our decoder lacks."""
    if (settings := quantization_settings(checkpoint)) is None:
        if any(name.endswith(".qweight") for name in checkpoint.tensors.names):
            raise ModelLoadError(
                f"{checkpoint.name} has AWQ or GPTQ weights, but its config.json has no quantization_config; "
                "copy its quantize_config.json there, and add the quant_method"
            )
        return checkpoint.tensors
    if isinstance(checkpoint.reader, MemoryReader):  # its library may have repacked the weights for a kernel
        raise UnsupportedSchemeError("a reader for quantized models in memory")
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    if (scheme := _SCHEMES.get(str(method).lower())) is None:
        raise UnsupportedSchemeError(f"the quantization {method!r}")
    if not any(name.endswith(_QUANTIZED_PARTS) for name in checkpoint.tensors.names):
        raise UnsupportedSchemeError(f"the quantization {method!r} in a checkpoint with no quantized matrix")
    with reading(f"the quantization_config of {checkpoint.name}"):
        return scheme(checkpoint.tensors, settings)
