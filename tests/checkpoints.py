"""Tiny random checkpoints, and transformers as the reference for them."""

import copy
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY = {
    "vocab_size": 515,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


@torch.no_grad()
def disturb(model):
    """Biases and norms start as zeros and ones, which would hide a decoder that ignores them."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def save_tiny(folder, family="llama", *, tokenizer=None, dtype=torch.float32, shard_size="1GB", **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{**TINY, "initializer_range": 0.15, **copy.deepcopy(options)})
    model = disturb(AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer is not None:
        AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return str(folder)


def save_adapter(base, folder, *, vocab_size=None, save_embedding_layers=False, **settings):
    """Returns the adapted model, not merged."""
    import peft

    model = load_reference(base)
    if vocab_size is not None:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12} | settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return adapted.eval()


def load_reference(model, dtype=torch.float32):
    """Its grouped product of experts takes no odd sizes."""
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype, experts_implementation="eager").eval()


@torch.inference_mode()
def reference_log_probs(reference, tokens):
    """[position, vocabulary], for the token after each position."""
    return reference(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


@torch.inference_mode()
def reference_greedy(reference, prompt, count, **options):
    ids = torch.tensor([prompt])
    out = reference.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options)
    return out[0, len(prompt) :].tolist()


def assert_matches(results, reference, tolerance=3e-4):
    """Greedy results with log-probs, against one forward pass of the reference for each."""
    for result in results:
        assert result.error is None
        ids = result.prompt_tokens + result.generated_tokens
        truth = reference_log_probs(reference, ids[:-1])
        assert result.generated_tokens == truth[len(result.prompt_tokens) - 1 :].argmax(-1).tolist()
        ours = torch.tensor(result.prompt_log_probs + result.generated_log_probs)
        torch.testing.assert_close(ours, truth[range(len(truth)), ids[1:]], atol=tolerance, rtol=0)


def random_prompts(*lengths):
    generator = random.Random(0)
    return [[generator.randrange(3, TINY["vocab_size"]) for _ in range(length)] for length in lengths]
