"""NeMo's `vLLMExporter`, on our engine. vLLM itself is not involved."""

import contextlib
import dataclasses
import json
import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from engine import (
    DynamicInferenceEngine,
    InferenceEngine,
    InferenceRequest,
    InvalidRequestError,
    ModelLoadError,
    SamplingParams,
)
from engine.coerce import as_int
from engine.params import MAX_TOP_N
from triton_models import nemo_vllm
from triton_models.generate_override import as_prompt, as_text, raise_if_failed, record_sentences, request_params
from triton_models.nemo_deployable import ENGINE_OPTIONS, SERVING_OPTIONS, NemoDeployable, take
from triton_models.wire_format import SequenceState

logger = logging.getLogger(__name__)

_SETTINGS = ("max_tokens", "min_tokens", "top_k", "top_p", "temperature", "seed", "n_log_probs", "n_prompt_log_probs")
_RAY_INPUTS = (*_SETTINGS, "lora_model_name", "apply_chat_template", "compute_logprob", "n_top_logprobs", "echo")


class vLLMExporter(NemoDeployable):
    """`export` loads a model into a dynamic engine, which `close()` frees. It writes nothing to disk."""

    _generating_methods = ("forward",)

    def __init__(self) -> None:
        self.request_timeout = None
        self._primary = nemo_vllm.FORMAT
        self.lora_models: dict[str, Any] = {}
        self._enable_lora = False
        self._adapted: InferenceEngine | None = None
        self._adapter_lock = threading.Lock()

    @cached_property
    def engine(self) -> InferenceEngine:  # type: ignore[override]
        """`export` sets it."""
        raise RuntimeError("this vLLMExporter has no model yet; call export() first")

    def export(
        self,
        model_path_id: str | os.PathLike[str],
        tokenizer: Any = None,
        trust_remote_code: bool = False,
        enable_lora: bool = False,
        tensor_parallel_size: int = 1,
        dtype: str = "auto",
        quantization: str | None = None,
        seed: int = 0,
        gpu_memory_utilization: float = 0.9,
        swap_space: float = 4,
        cpu_offload_gb: float = 0,
        enforce_eager: bool = False,
        task: str = "auto",
        model_format: str = "megatron_bridge",
        hf_model_id: str | None = None,
        **options: Any,
    ) -> None:
        """`options` takes the engine's other options, `request_timeout` and `primary_format`."""
        serving = {"primary_format": "nemo_vllm", **take(options, SERVING_OPTIONS)}
        if unknown := [name for name in options if name not in ENGINE_OPTIONS]:
            raise ValueError(f"export does not support {', '.join(unknown)}")
        if task not in ("auto", "generate"):
            raise ValueError(f"task must be 'auto' or 'generate', got {task!r}")
        if model_format not in ("hf", "megatron_bridge"):
            raise ValueError(f"model_format must be 'hf' or 'megatron_bridge', got {model_format!r}")
        if cpu_offload_gb:
            raise ValueError("cpu_offload_gb cannot apply: the weights stay on their device; try quantization='int8'")
        supplies_tokenizer = tokenizer is None and model_format != "hf"
        for name, is_set, reason in (
            ("seed", seed != 0, "a seed belongs to a request, so send one with each"),
            ("swap_space", swap_space != 4, "a request that loses its place in the KV cache is recomputed"),
            ("enforce_eager", enforce_eager, "the cuda backend always uses CUDA graphs, and backend='torch' never"),
            ("hf_model_id", hf_model_id and not supplies_tokenizer, "it only supplies a checkpoint's tokenizer"),
        ):
            if is_set:
                logger.warning("%s has no effect: %s", name, reason)

        self.close()
        self._source = model_path_id
        self._options = options | {
            "tokenizer": hf_model_id if supplies_tokenizer else tokenizer,
            "trust_remote_code": trust_remote_code,
            "tensor_parallel_size": tensor_parallel_size,
            "dtype": dtype,
            "quantization": quantization,
            "gpu_memory_utilization": gpu_memory_utilization,
        }
        super().__init__(DynamicInferenceEngine.from_pretrained(model_path_id, **self._options), **serving)
        self._enable_lora = enable_lora
        for name, adapter in self.lora_models.items() if enable_lora else ():
            self._load_adapter(name, adapter)

    def add_lora_models(self, lora_model_name: str, lora_model: str | os.PathLike[str]) -> None:
        """Loads an adapter for `forward` and for clients to name, now or with `export(enable_lora=True)`."""
        if self._enable_lora and self.lora_models.get(lora_model_name) != lora_model:
            self._load_adapter(lora_model_name, lora_model)
        self.lora_models[lora_model_name] = lora_model

    def close(self) -> None:
        for engine in filter(None, (self._adapted, vars(self).get("engine"))):
            engine.close()
        self._adapted, self._enable_lora = None, False

    def forward(
        self,
        input_texts: Sequence[str],
        max_tokens: int = 16,
        min_tokens: int = 0,
        top_k: int = 1,
        top_p: float = 0.1,
        temperature: float = 1.0,
        n_log_probs: int | None = None,
        n_prompt_log_probs: int | None = None,
        seed: int | None = None,
        lora_model_name: str | None = None,
    ) -> dict[str, Any]:
        """The `sentences`, their `token_ids`, the log-probs that were asked for, and the engine's `results`."""
        counts = {"log_probs": n_log_probs, "prompt_log_probs": n_prompt_log_probs}
        top_n = {output: as_int(f"n_{output}", count, 0, MAX_TOP_N) for output, count in counts.items() if count}
        served = request_params.get()
        base = served or SamplingParams(skip_prompt_log_probs=True)
        try:
            params = dataclasses.replace(
                base,
                num_tokens_to_generate=max_tokens,
                min_tokens=min_tokens,
                top_k=0 if top_k == -1 else top_k,
                top_p=top_p,
                temperature=temperature,
                seed=seed,
                return_log_probs=base.return_log_probs or bool(top_n),
                skip_prompt_log_probs=base.skip_prompt_log_probs and "prompt_log_probs" not in top_n,
                top_n_logprobs=max([base.top_n_logprobs, *top_n.values()]),
            )
        except InvalidRequestError as error:
            field = "max_tokens" if error.field == "num_tokens_to_generate" else error.field
            raise InvalidRequestError(field, error.problem) from None
        prompts = list(map(as_prompt, [input_texts] if isinstance(input_texts, str) else input_texts))
        with self._engine_for(lora_model_name) as engine:
            if lora_model_name is not None:
                params = dataclasses.replace(params, lora_name=lora_model_name if engine is self.engine else None)
            results = engine.generate(prompts, params, wait_for_room=served is None, abort_on_failure=True)
        raise_if_failed(results)

        output: dict[str, Any] = {
            "sentences": [result.generated_text for result in results],
            "token_ids": [result.generated_tokens for result in results],
            "results": results,
        }
        for name, count in top_n.items() if results else ():
            rows = [nemo_vllm.by_text(self.engine, nemo_vllm.tops(result, name, count)) for result in results]
            output[name] = nemo_vllm.cells(rows).astype(bytes).astype(str)
        if "prompt_log_probs" in top_n:
            output["prompt_token_ids"] = [result.prompt_tokens[1:] for result in results]  # the first has no log-prob
        return output

    def ray_infer_fn(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """`forward`, with the inputs and the log-probs of NeMo's OpenAI routes."""
        values = self._ray_values(inputs, _RAY_INPUTS)
        prompts = inputs.get("prompts", ())
        prompts = [prompts] if isinstance(prompts, str) else prompts
        if values.pop("apply_chat_template", False):
            prompts = list(map(self.apply_chat_template, prompts))
        echo, top_n = values.pop("echo", False), values.pop("n_top_logprobs", 0)
        if values.pop("compute_logprob", False):
            values |= dict.fromkeys(["n_log_probs", *["n_prompt_log_probs"] * bool(echo)], top_n or 1)
        return self.post_process_logprobs_to_OAI(self.forward(prompts, **values), echo, top_n)

    def post_process_logprobs_to_OAI(
        self, output_dict: dict[str, Any], echo: bool = False, n_top_logprobs: int = 0
    ) -> dict[str, Any]:
        """Turns `forward`'s `log_probs` into one number for each token, with the likeliest in `top_logprobs`."""
        if "log_probs" not in output_dict:
            return output_dict
        results: Sequence[InferenceRequest] = output_dict["results"]
        with_prompt = echo and "prompt_log_probs" in output_dict
        names = ["prompt_log_probs"] * with_prompt + ["log_probs"]
        if n_top_logprobs:
            rows = zip(*(output_dict[name] for name in names), strict=True)
            output_dict["top_logprobs"] = [
                [dict(list(json.loads(cell).items())[:n_top_logprobs]) for part in row for cell in part if cell != "0"]
                for row in rows
            ]
        output_dict["log_probs"] = [
            [*((with_prompt and result.prompt_log_probs) or ()), *(result.generated_log_probs or ())]
            for result in results
        ]
        return output_dict

    def _run_override(self, sequences: Sequence[SequenceState]) -> None:
        params, top_n = sequences[0].row.params, sequences[0].row.top_n
        length = params.num_tokens_to_generate
        output = self.forward(
            input_texts=[as_text(self.engine, sequence.prompt) for sequence in sequences],
            max_tokens=self.engine.max_seq_len if length is None else length,
            min_tokens=params.min_tokens,
            top_k=params.top_k,
            top_p=params.top_p,
            temperature=params.temperature,
            n_log_probs=top_n.get("log_probs"),
            n_prompt_log_probs=top_n.get("prompt_log_probs"),
            seed=params.seed,
        )
        record_sentences(sequences, output, "forward")

    def _load_adapter(self, name: str, adapter: str | os.PathLike[str]) -> None:
        try:
            self.engine.load_adapter(name, adapter, replace=True)
        except ModelLoadError as error:
            logger.warning("forward will try to merge %s into a second copy of the model: %s", name, error)
            if name in self.engine.adapters:
                self.engine.unload_adapter(name)

    @contextlib.contextmanager
    def _engine_for(self, lora_model_name: str | None) -> Iterator[InferenceEngine]:
        """An adapter that the engine cannot switch is merged into a second copy. One is kept, so those take turns."""
        plain = self.engine
        if lora_model_name is None or lora_model_name in plain.adapters:
            yield plain
            return
        if not self._enable_lora:
            raise ValueError("lora_model_name needs export(enable_lora=True)")
        if lora_model_name not in self.lora_models:
            raise ValueError(f"lora_model_name {lora_model_name!r} has not been given to add_lora_models")
        adapter = self.lora_models[lora_model_name]
        with self._adapter_lock:
            if self._adapted is not None and self._adapted.config.adapter != adapter:
                self._adapted.close()
                self._adapted = None
            if self._adapted is None:
                options = self._options | {"adapter": adapter, "lora_adapters": None}
                self._adapted = DynamicInferenceEngine.from_pretrained(self._source, **options)
            yield self._adapted
