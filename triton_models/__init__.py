"""Triton tensors to engine requests and back."""

from triton_models.deployable import Call, ITritonDeployable, NonBlockingDeployable, NonBlockingModel
from triton_models.errors import ErrorCode, TritonError
from triton_models.huggingface import HuggingFaceLLMDeploy
from triton_models.llm import LLMDeployable
from triton_models.megatron import MegatronLLMDeployable
from triton_models.pooling import PoolingDeployable
from triton_models.pytriton_internals import fix_libpython_for_stock_triton
from triton_models.vllm_exporter import vLLMExporter

# On import, because `with Triton():` may start its server before any deployable is built.
fix_libpython_for_stock_triton()

__all__ = [
    "Call",
    "ErrorCode",
    "HuggingFaceLLMDeploy",
    "ITritonDeployable",
    "LLMDeployable",
    "MegatronLLMDeployable",
    "NonBlockingDeployable",
    "NonBlockingModel",
    "PoolingDeployable",
    "TritonError",
    "vLLMExporter",
]
