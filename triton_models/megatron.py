"""NeMo's `MegatronLLMDeployable`, on our engine."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from engine import DynamicInferenceEngine, InferenceRequest, SamplingParams, Status
from engine.coerce import INT32_MAX, as_float, as_int
from engine.nemo_options import default_seq_len, parallel_sizes
from triton_models import generation, nemo
from triton_models.generate_override import as_prompt, as_text, record_sentences, request_params
from triton_models.nemo_deployable import ENGINE_OPTIONS, SERVING_OPTIONS, NemoDeployable, take, with_renamed
from triton_models.overlapping import is_overridden
from triton_models.wire_format import SequenceState, padded

logger = logging.getLogger(__name__)

_JOINED = "a checkpoint loads whatever parallelism it was saved under; use tensor_model_parallel_size to split it"
_NO_PIPELINE = "there is no pipeline parallelism"
_NOT_SPLIT = "sequences are not split over devices"
# Each argument's value in NeMo when it is not in use, and why another changes nothing here.
_WITHOUT_EFFECT = {
    "pipeline_model_parallel_size": (1, _JOINED),
    "expert_model_parallel_size": (1, _JOINED),
    "expert_tensor_parallel_size": (1, _JOINED),
    "context_parallel_size": (1, _NOT_SPLIT),
    "sequence_parallel": (False, _NOT_SPLIT),
    "inference_batch_times_seqlen_threshold": (32768, "use max_step_tokens to size a step"),
    "micro_batch_size": (None, "use max_batch_size and max_step_tokens to size a step"),
    "enable_flash_decode": (False, "each backend has its own attention kernels"),
    "enable_cuda_graphs": (False, "the cuda backend always uses CUDA graphs"),
    "random_seed": (None, "a seed belongs to a request, so send one with each"),
    "legacy_ckpt": (False, "Transformer Engine's state is never read, so its version does not matter"),
    "legacy_model_format": (False, "requests always join the running batch"),
    "model_type": ("gpt", "the type is read from the checkpoint"),
    "model_format": (None, "the format is read from the checkpoint"),
    "account_for_embedding_in_pipeline_split": (False, _NO_PIPELINE),
    "account_for_loss_in_pipeline_split": (False, _NO_PIPELINE),
    "num_layers_in_first_pipeline_stage": (None, _NO_PIPELINE),
    "num_layers_in_last_pipeline_stage": (None, _NO_PIPELINE),
}
_RAY_INPUTS = (
    *("temperature", "top_k", "top_p", "max_length", "random_seed", "apply_chat_template", "echo"),
    *("compute_logprob", "n_top_logprobs", "stop_words", "text_only"),
)


class MegatronLLMDeployable(NemoDeployable):
    """Loads a Megatron or NeMo checkpoint into a dynamic engine of its own, which `close()` frees.

    `options` takes the engine's options, `request_timeout` and `primary_format`.
    """

    _generating_methods = ("generate", "remove_eos_token")
    _chat_methods = ("apply_chat_template", "str_to_dict")

    def __init__(
        self,
        megatron_checkpoint_filepath: str | os.PathLike[str],
        num_devices: int | None = None,
        num_nodes: int | None = None,
        tensor_model_parallel_size: int | None = None,
        pipeline_model_parallel_size: int = 1,
        context_parallel_size: int = 1,
        expert_model_parallel_size: int = 1,
        expert_tensor_parallel_size: int = 1,
        sequence_parallel: bool = False,
        params_dtype: Any = None,
        inference_batch_times_seqlen_threshold: int = 32768,
        inference_max_seq_length: int | None = None,
        enable_flash_decode: bool = False,
        enable_cuda_graphs: bool = False,
        max_batch_size: int = 8,
        random_seed: int | None = None,
        legacy_ckpt: bool = False,
        model_type: str = "gpt",
        micro_batch_size: int | None = None,
        buffer_size_gb: float | None = None,
        legacy_model_format: bool = False,
        **options: Any,
    ) -> None:
        unused = {name: value for name, value in locals().items() if name in _WITHOUT_EFFECT}
        unused |= take(options, _WITHOUT_EFFECT)
        serving, tokenizer = take(options, SERVING_OPTIONS), options.pop("tokenizer_id_path", None)
        if unknown := [name for name in options if name not in ENGINE_OPTIONS]:
            raise ValueError(f"{', '.join(unknown)} cannot apply: the model's settings are read from its checkpoint")
        if model_type not in ("gpt", "mamba"):
            raise ValueError(f"model_type must be 'gpt' or 'mamba', got {model_type!r}")
        cache_gib = None if buffer_size_gb is None else as_float("buffer_size_gb", buffer_size_gb, 0, 2**18)
        options = with_renamed(
            {**options, "max_batch_size": max_batch_size},
            {
                "tensor_parallel_size": ("tensor_model_parallel_size", tensor_model_parallel_size),
                "dtype": ("params_dtype", params_dtype),
                "max_seq_len": ("inference_max_seq_length", inference_max_seq_length),
                "kv_cache_bytes": ("buffer_size_gb", None if cache_gib is None else int(cache_gib * 2**30)),
                "tokenizer": ("tokenizer_id_path", tokenizer),
            },
        )
        devices = None if num_devices is None else as_int("num_devices", num_devices, 1, INT32_MAX)
        nodes = 1 if num_nodes is None else as_int("num_nodes", num_nodes, 1, INT32_MAX)
        options |= parallel_sizes(devices, nodes, options)
        for name, value in unused.items():
            if value not in (None, _WITHOUT_EFFECT[name][0]):
                logger.warning("%s has no effect: %s", name, _WITHOUT_EFFECT[name][1])
        if options.get("max_seq_len") is None:
            options["max_seq_len"] = default_seq_len(megatron_checkpoint_filepath, options)

        super().__init__(DynamicInferenceEngine.from_pretrained(megatron_checkpoint_filepath, **options), **serving)
        self.max_batch_size = max_batch_size
        self.enable_cuda_graphs = enable_cuda_graphs

    def generate(
        self, prompts: Sequence[str | Sequence[int]], inference_params: SamplingParams | None = None
    ) -> list[InferenceRequest]:
        """One result per prompt, in order. A prompt that fails says so in its result."""
        for_a_client = request_params.get() is not None
        return self.engine.generate(
            list(map(as_prompt, prompts)) if isinstance(prompts, list | tuple) else prompts,
            inference_params,
            wait_for_room=not for_a_client,
            abort_on_failure=for_a_client,
        )

    def remove_eos_token(self, text: Sequence[str]) -> list[str]:
        """Cuts each text at its last end-of-sequence token."""
        eos = getattr(self.tokenizer, "eos_token", None)
        return [each.rsplit(eos, 1)[0] if eos else each for each in text]

    def str_to_dict(self, json_str: str) -> Any:
        return json.loads(json_str)

    def ray_infer_fn(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Like `triton_infer_fn`, with plain Python values, and one setting for all the prompts."""
        values = {"top_k": 0, **self._ray_values(inputs, _RAY_INPUTS)}
        words = values.pop("stop_words", ())
        values["stop_words_list"] = [words] if isinstance(words, str) else words
        sequences = self._answer_values(inputs.get("prompts", ()), values)
        as_texts = values.get("text_only", True)
        reply: dict[str, Any] = {
            "sentences": [each.echo + each.text if as_texts else each.result for each in sequences]
        }
        if values.get("compute_logprob") and sequences:
            reply["log_probs"] = padded([np.array(nemo.log_probs(sequence), np.float32) for sequence in sequences], 0)
        if values.get("n_top_logprobs"):
            reply["top_logprobs"] = list(map(nemo.top_log_probs, sequences))
        return reply

    def _messages(self, text: str) -> Any:
        return self.str_to_dict(text)

    def _run_override(self, sequences: Sequence[SequenceState]) -> None:
        prompts = [as_text(self.engine, sequence.prompt) for sequence in sequences]
        results = list(self.generate(prompts, sequences[0].row.params))
        are_ours = len(results) == len(sequences) and all(isinstance(each, InferenceRequest) for each in results)
        if are_ours and any(result.status is Status.FAILED for result in results):
            generation.record_results(sequences, results)  # raises, with the client's name for the input
        texts: list[Any] = [getattr(result, "generated_text", None) for result in results]
        # The engine's text has no end token, so ours would only cut a text that spells one.
        if is_overridden(self, "remove_eos_token"):
            texts = self.remove_eos_token(texts)
        record_sentences(sequences, {"sentences": texts, "results": results if are_ours else None}, "generate")
