"""Each engine as a function that runs requests to their full length, and returns how many tokens each got."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.workloads import LONGEST_REQUEST, MAX_CONCURRENT_REQUESTS, TEMPERATURE, TOP_P, Request

Generate = Callable[[list[Request], bool], list[int]]


def load_tideloop(folder: str, device: str) -> Generate:
    from engine import DynamicInferenceEngine, SamplingParams

    engine = DynamicInferenceEngine.from_pretrained(
        folder,
        device=device,
        backend="torch" if device == "cpu" else "cuda",  # by name, so that a fallback is never measured
        max_batch_size=MAX_CONCURRENT_REQUESTS,
    )

    def generate(requests: list[Request], sampled: bool) -> list[int]:
        options: dict[str, Any] = {"top_k": 1}
        if sampled:
            options = {"temperature": TEMPERATURE, "top_p": TOP_P, "return_log_probs": True}
        params = [
            SamplingParams(num_tokens_to_generate=length, termination_id=-1, skip_prompt_log_probs=True, **options)
            for _, length in requests
        ]
        results = engine.generate([prompt for prompt, _ in requests], params)
        if error := next((result.error for result in results if result.error), None):
            raise RuntimeError(f"a request failed: {error}")
        return [len(result.generated_tokens) for result in results]

    return generate


def load_transformers(folder: str, device: str) -> Generate:
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.to(device)
    model.generation_config.eos_token_id = None

    def run_batch(requests: list[Request], sampled: bool) -> int:
        width = max(len(prompt) for prompt, _ in requests)
        padded = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt, _ in requests], device=device)
        sampling = {"temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0, "output_logits": True}
        output = model.generate(
            padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=max(length for _, length in requests),
            do_sample=sampled,
            return_dict_in_generate=True,
            **(sampling if sampled else {}),
        )
        tokens = output.sequences[:, width:]
        for step, logits in enumerate(output.logits or ()):
            logits.log_softmax(-1).gather(1, tokens[:, step, None]).cpu()
        return tokens.cpu().shape[1]

    def generate(requests: list[Request], sampled: bool) -> list[int]:
        # A batch runs until its longest request ends, so requests of similar length go together.
        ordered = sorted(requests, key=lambda request: request.output_length)
        lengths = []
        for start in range(0, len(ordered), MAX_CONCURRENT_REQUESTS):
            batch = ordered[start : start + MAX_CONCURRENT_REQUESTS]
            steps = run_batch(batch, sampled)
            lengths += [min(steps, length) for _, length in batch]
        return lengths

    return generate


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
