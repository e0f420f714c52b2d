"""NeMo's `HuggingFaceLLMDeploy`, on our engine."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from engine import DynamicInferenceEngine
from engine.models.configuration import names_own_code
from triton_models import nemo
from triton_models.generate_override import as_text, record_sentences
from triton_models.huggingface_generate import details_of, generate
from triton_models.nemo_deployable import ENGINE_OPTIONS, SERVING_OPTIONS, SEVERAL_GPUS, NemoDeployable, take
from triton_models.wire_format import SequenceState

logger = logging.getLogger(__name__)

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_SPREADING_DEVICE_MAPS = ("balanced", "balanced_low_0", "sequential")
_RAY_INPUTS = (
    *("temperature", "top_k", "top_p", "max_tokens", "apply_chat_template", "echo"),
    *("compute_logprob", "n_top_logprobs", "output_logits", "output_scores"),
)


class HuggingFaceLLMDeploy(NemoDeployable):
    """Loads a model into a dynamic engine of its own, which `close()` frees.

    `hf_kwargs` takes the engine's options, `request_timeout` and `primary_format`. Any others go to
    transformers' `from_pretrained`.
    """

    def __init__(
        self,
        hf_model_id_path: str | None = None,
        hf_peft_model_id_path: str | None = None,
        tokenizer_id_path: str | None = None,
        model: Any = None,
        tokenizer: Any = None,
        tokenizer_padding: bool = True,
        tokenizer_truncation: bool = True,
        tokenizer_padding_side: str = "left",
        task: str | None = "text-generation",
        torch_dtype: Any = "auto",
        device_map: Any = "auto",
        **hf_kwargs: Any,
    ) -> None:
        if hf_model_id_path is None and model is None:
            raise ValueError("HuggingFaceLLMDeploy needs hf_model_id_path or model")
        if task != "text-generation":
            raise ValueError(f"task must be 'text-generation', got {task!r}")
        if hf_kwargs.pop("tp_plan", None) is not None:
            raise ValueError(f"tp_plan cannot apply: {SEVERAL_GPUS}")
        if tokenizer_padding is not True or tokenizer_padding_side != "left":
            logger.warning("tokenizer_padding and tokenizer_padding_side have no effect: prompts are never padded")
        if hf_model_id_path is not None and model is not None:
            logger.warning("Both hf_model_id_path and model were given: the weights come from model")

        serving = take(hf_kwargs, SERVING_OPTIONS)
        options = {
            "dtype": torch_dtype or "auto",
            "device": _device(device_map),
            "adapter": hf_peft_model_id_path,
            "tokenizer": tokenizer_id_path if tokenizer is None else tokenizer,
            **take(hf_kwargs, ENGINE_OPTIONS),
        }
        if model is not None and hf_kwargs:
            raise ValueError(f"{', '.join(hf_kwargs)} cannot apply to a model that is already loaded")
        if model is None and os.path.isdir(str(hf_model_id_path)) and options.pop("revision", None):
            logger.warning("revision has no effect: %s is a folder", hf_model_id_path)  # transformers allows it too
        if model is None and options.get("rope_scaling") and _has_own_code(str(hf_model_id_path), options, hf_kwargs):
            hf_kwargs |= take(options, ("rope_scaling",))  # only that code knows what the settings mean
        if hf_kwargs:
            model = _load_with_transformers(str(hf_model_id_path), options, hf_kwargs)
        if model is not None and options["tokenizer"] is None:
            options["tokenizer"] = hf_model_id_path

        source: Any = hf_model_id_path if model is None else model
        engine = DynamicInferenceEngine.from_pretrained(source, **options)
        super().__init__(engine, **serving)
        self.hf_model_id_path = hf_model_id_path
        self.hf_peft_model_id_path = hf_peft_model_id_path
        self.task = task
        if engine.tokenizer.pretrained is None:
            self.close()
            raise ValueError("this model has no tokenizer; pass tokenizer or tokenizer_id_path")

    def generate(self, *, text_inputs: str | Sequence[str], **options: Any) -> list[str] | dict[str, Any]:
        """The continuation of each text. The options are those of transformers' `generate`."""
        return generate(self.engine, [text_inputs] if isinstance(text_inputs, str) else text_inputs, options)

    def ray_infer_fn(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Like `triton_infer_fn`, with plain Python values, and one setting for all the prompts."""
        values = self._ray_values(inputs, _RAY_INPUTS)
        sequences = self._answer_values(inputs["prompts"], values)
        reply: dict[str, Any] = {"sentences": [sequence.echo + sequence.text for sequence in sequences]}
        if values.get("compute_logprob"):
            reply["log_probs"] = list(map(nemo.log_probs, sequences))
        if values.get("n_top_logprobs"):
            reply["top_logprobs"] = list(map(nemo.top_log_probs, sequences))
        if values.get("output_logits") or values.get("output_scores"):
            reply |= details_of([sequence.result for sequence in sequences])
        return reply

    def _run_override(self, sequences: Sequence[SequenceState]) -> None:
        params = sequences[0].row.params
        length = params.num_tokens_to_generate
        output = self.generate(
            text_inputs=[as_text(self.engine, sequence.prompt) for sequence in sequences],
            do_sample=params.top_k != 1,
            top_k=params.top_k,
            top_p=params.top_p,
            temperature=params.temperature,
            max_new_tokens=self.engine.max_seq_len if length is None else length,
            output_logits=params.return_logits,
            output_scores=params.return_scores,
            return_dict_in_generate=any(sequence.row.outputs for sequence in sequences),
            echo=False,
            sampling_params=params,
        )
        record_sentences(sequences, output, "generate")


def _device(device_map: Any) -> str:
    """The one device that `device_map` names."""
    if isinstance(device_map, Mapping) and len(set(device_map.values())) == 1:
        (device_map,) = set(device_map.values())
    if device_map in _SPREADING_DEVICE_MAPS:
        logger.warning("device_map=%r has no effect: %s", device_map, SEVERAL_GPUS)
    if device_map in (None, "auto", *_SPREADING_DEVICE_MAPS):
        return "auto"
    try:
        return f"cuda:{device_map}" if isinstance(device_map, int) else str(torch.device(device_map))
    except (RuntimeError, TypeError):
        raise ValueError(f"device_map must be 'auto' or one device, got {device_map!r}; {SEVERAL_GPUS}") from None


def _has_own_code(path: str, options: Mapping[str, Any], hf_kwargs: Mapping[str, Any]) -> bool:
    if not options.get("trust_remote_code"):
        return False

    from transformers import PreTrainedConfig

    settings, _ = PreTrainedConfig.get_config_dict(path, **take({**options, **hf_kwargs}, _HUB_OPTIONS))
    return names_own_code(settings.get("auto_map"))


def _load_with_transformers(path: str, options: dict[str, Any], hf_kwargs: Mapping[str, Any]) -> Any:
    """Also puts the tokenizer in `options`, as it must come from the same revision."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    trust = {"trust_remote_code": options.get("trust_remote_code", False)}
    hf_kwargs = {**hf_kwargs, **take(options, ("revision",))}
    if options["tokenizer"] is None:
        hub_options = {name: hf_kwargs[name] for name in _HUB_OPTIONS if name in hf_kwargs}
        options["tokenizer"] = AutoTokenizer.from_pretrained(path, **trust, **hub_options)
    return AutoModelForCausalLM.from_pretrained(path, dtype=options["dtype"], **trust, **hf_kwargs)
