"""Each engine as a function that runs requests to their full length, and returns how many tokens each got."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.workloads import LONGEST_REQUEST, MAX_CONCURRENT_REQUESTS, TEMPERATURE, TOP_P, Request

Generate = Callable[[list[Request], bool], list[int]]


def load_tideloop(folder: str, device: str) -> Generate:
    from benchmarks.runners.tideloop_runner import sampling_params
    from engine import DynamicInferenceEngine

    engine = DynamicInferenceEngine.from_pretrained(
        folder,
        device=device,
        backend="torch" if device == "cpu" else "cuda",  # by name, so that a fallback is never measured
        max_batch_size=MAX_CONCURRENT_REQUESTS,
    )

    def generate(requests: list[Request], sampled: bool) -> list[int]:
        params = [sampling_params(length, sampled) for _, length in requests]
        results = engine.generate([prompt for prompt, _ in requests], params)
        if error := next((result.error for result in results if result.error), None):
            raise RuntimeError(f"a request failed: {error}")
        return [len(result.generated_tokens) for result in results]

    return generate


def load_transformers(folder: str, device: str) -> Generate:
    from transformers import AutoModelForCausalLM

    from benchmarks.runners.transformers_runner import generate_padded

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.to(device)
    model.generation_config.eos_token_id = None
    return lambda requests, sampled: [completion.length for completion in generate_padded(model, requests, sampled)]


def load_vllm(folder: str, device: str) -> Generate:
    import vllm

    llm = vllm.LLM(
        folder,
        dtype="bfloat16",
        max_model_len=LONGEST_REQUEST + 1,
        max_num_seqs=MAX_CONCURRENT_REQUESTS,
        gpu_memory_utilization=0.85,
        skip_tokenizer_init=True,
    )

    def generate(requests: list[Request], sampled: bool) -> list[int]:
        options = {"temperature": TEMPERATURE, "top_p": TOP_P, "logprobs": 0} if sampled else {"temperature": 0}
        params = [vllm.SamplingParams(max_tokens=n, ignore_eos=True, detokenize=False, **options) for _, n in requests]
        results = llm.generate([{"prompt_token_ids": prompt} for prompt, _ in requests], params, use_tqdm=False)
        return [len(result.outputs[0].token_ids) for result in results]

    return generate


CONTENDERS = {"tideloop": load_tideloop, "transformers": load_transformers, "vllm": load_vllm}
