"""Adapters and new weights reach the captured graphs."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import DynamicInferenceEngine, SamplingParams
from tests.engine.backends.cuda.support import DEVICE, INTERPRETED

PROMPTS = [list(range(10, 19)), [7], [300, 5, 41]]
OPTIONS = {"dtype": "float32", "max_batch_size": 4, "max_step_tokens": 16, "kv_cache_bytes": 2**20}


def params(name, count=2):
    scored = {"return_log_probs": True, "skip_prompt_log_probs": True}
    return SamplingParams(num_tokens_to_generate=count, top_k=1, termination_id=-1, lora_name=name, **scored)


def save_lora(folder, weights, rank, modules):
    """Without PEFT, which a GPU machine may lack."""
    generator, tensors = torch.Generator().manual_seed(rank), {}
    for name, weight in weights.items():
        if (module := name.removesuffix(".weight")).endswith(modules):
            for factor, shape in (("A", (rank, weight.shape[1])), ("B", (len(weight), rank))):
                tensors[f"base_model.model.{module}.lora_{factor}.weight"] = 0.1 * torch.randn(
                    shape, generator=generator
                )
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 8}))
    return folder


def test_adapters_and_new_weights_match_the_torch_backend(small_model, tmp_path, monkeypatch):
    weights = load_file(f"{small_model}/model.safetensors")
    first, second = save_lora(tmp_path / "1", weights, 3, "_proj"), save_lora(tmp_path / "2", weights, 8, "v_proj")

    def log_probs(**options):
        with DynamicInferenceEngine.from_pretrained(small_model, lora_adapters={"a": first}, **options) as engine:
            under_way = engine.add_request(0, PROMPTS[0], params("a"))
            engine.step_modern()
            engine.load_adapter("b", second)  # while the next step is launched
            results = engine.generate(PROMPTS[1:], [params(None), params("b")])
            engine.update_weights({name: -tensor for name, tensor in weights.items() if "down_proj" in name})
            results += [under_way.result(), *engine.generate(PROMPTS[1:], [params("a"), params(None)])]
        return [value for result in results for value in result.generated_log_probs]

    expected = log_probs(backend="torch", device="cpu", **OPTIONS)
    if INTERPRETED:
        from tests.engine.backends.cuda.strict_gpu import StrictGpu

        StrictGpu(monkeypatch)
    assert log_probs(backend="cuda", device=DEVICE, **OPTIONS) == pytest.approx(expected, abs=2e-3)
