"""NeMo's `HuggingFaceLLMDeploy`, on our engine."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from engine import DynamicInferenceEngine
from engine.config import EngineConfig
from triton_models import nemo
from triton_models.admission import admit
from triton_models.generate_override import complete_through
from triton_models.huggingface_generate import details_of, generate
from triton_models.llm import LLMDeployable
from triton_models.overlapping import is_overridden
from triton_models.wire_format import Answer

logger = logging.getLogger(__name__)

_ENGINE_OPTIONS = frozenset(field.name for field in dataclasses.fields(EngineConfig))
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_SEVERAL_GPUS = "to spread a model over several GPUs, pass tensor_parallel_size=N and start one process"
_SPREADING_DEVICE_MAPS = ("balanced", "balanced_low_0", "sequential")
_RAY_INPUTS = (
    *("temperature", "top_k", "top_p", "max_tokens", "apply_chat_template", "echo"),
    *("compute_logprob", "n_top_logprobs", "output_logits", "output_scores"),
)


class HuggingFaceLLMDeploy(LLMDeployable):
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
            raise ValueError(f"tp_plan cannot apply: {_SEVERAL_GPUS}")
        if tokenizer_padding is not True or tokenizer_padding_side != "left":
            logger.warning("tokenizer_padding and tokenizer_padding_side have no effect: prompts are never padded")
        if hf_model_id_path is not None and model is not None:
            logger.warning("Both hf_model_id_path and model were given: the weights come from model")

        serving = {name: hf_kwargs.pop(name) for name in ("request_timeout", "primary_format") if name in hf_kwargs}
        options = {
            "dtype": torch_dtype or "auto",
            "device": _device(device_map),
            "adapter": hf_peft_model_id_path,
            "tokenizer": tokenizer_id_path if tokenizer is None else tokenizer,
            **{name: hf_kwargs.pop(name) for name in _ENGINE_OPTIONS & hf_kwargs.keys()},
        }
        if model is not None and hf_kwargs:
            raise ValueError(f"{', '.join(hf_kwargs)} cannot apply to a model that is already loaded")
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
        self.tokenizer = engine.tokenizer.pretrained
        if self.tokenizer is None:
            self.close()
            raise ValueError("this model has no tokenizer; pass tokenizer or tokenizer_id_path")

    def close(self) -> None:
        self.engine.close()

    def apply_chat_template(
        self, messages: str | Sequence[Mapping[str, Any]], add_generation_prompt: bool = True
    ) -> str:
        """The prompt for a list of messages, which may come as JSON text."""
        messages = json.loads(messages) if isinstance(messages, str) else messages
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_generation_prompt)

    def generate(self, *, text_inputs: str | Sequence[str], **options: Any) -> list[str] | dict[str, Any]:
        """The continuation of each text. The options are those of transformers' `generate`."""
        return generate(self.engine, [text_inputs] if isinstance(text_inputs, str) else text_inputs, options)

    def _complete(self, answers: Sequence[Answer]) -> None:
        if self._overrides_generate():
            complete_through(self.generate, self.engine, answers)
        else:
            super()._complete(answers)

    def _overrides_generate(self) -> bool:
        return is_overridden(self, "generate")

    def ray_infer_fn(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Like `triton_infer_fn`, with plain Python values, and one setting for all the prompts."""
        values = {name: value for name, value in inputs.items() if value is not None and name != "prompts"}
        if unsupported := [name for name in values if name not in _RAY_INPUTS]:
            raise ValueError(f"ray_infer_fn does not support {', '.join(unsupported)}")
        texts = [prompt if isinstance(prompt, str) else json.dumps(prompt) for prompt in inputs["prompts"]]
        rows = [
            nemo.decode_row({**values, "prompts": text.encode()}, index, self.request_timeout)
            for index, text in enumerate(texts)
        ]
        answers = admit(self.engine, rows)
        self._complete(answers)
        reply: dict[str, Any] = {"sentences": [answer.echo + answer.text for answer in answers]}
        if values.get("compute_logprob"):
            reply["log_probs"] = list(map(nemo.log_probs, answers))
        if values.get("n_top_logprobs"):
            reply["top_logprobs"] = list(map(nemo.top_log_probs, answers))
        if values.get("output_logits") or values.get("output_scores"):
            reply |= details_of([answer.result for answer in answers])
        return reply

    def generate_other_ranks(self) -> NoReturn:
        raise RuntimeError(f"generate_other_ranks cannot apply, as there is no torchrun here: {_SEVERAL_GPUS}")


def _device(device_map: Any) -> str:
    """The one device that `device_map` names."""
    if isinstance(device_map, Mapping) and len(set(device_map.values())) == 1:
        (device_map,) = set(device_map.values())
    if device_map in _SPREADING_DEVICE_MAPS:
        logger.warning("device_map=%r has no effect: %s", device_map, _SEVERAL_GPUS)
    if device_map in (None, "auto", *_SPREADING_DEVICE_MAPS):
        return "auto"
    try:
        return f"cuda:{device_map}" if isinstance(device_map, int) else str(torch.device(device_map))
    except (RuntimeError, TypeError):
        raise ValueError(f"device_map must be 'auto' or one device, got {device_map!r}; {_SEVERAL_GPUS}") from None


def _load_with_transformers(path: str, options: dict[str, Any], hf_kwargs: Mapping[str, Any]) -> Any:
    """Also puts the tokenizer in `options`, as it must come from the same revision."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    trust = {"trust_remote_code": options.get("trust_remote_code", False)}
    if options["tokenizer"] is None:
        hub_options = {name: hf_kwargs[name] for name in _HUB_OPTIONS if name in hf_kwargs}
        options["tokenizer"] = AutoTokenizer.from_pretrained(path, **trust, **hub_options)
    return AutoModelForCausalLM.from_pretrained(path, dtype=options["dtype"], **trust, **hf_kwargs)
