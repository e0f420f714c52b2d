"""A small loop of reinforcement learning: generate, take a training step, and hand the engine the new weights.

The reward is for short words. Each round prints how far the engine's
log-probs are from the trainer's, which would grow if the engine served stale weights.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM

from engine import DynamicInferenceEngine, InferenceRequest, SamplingParams


def log_probs_of(model: torch.nn.Module, result: InferenceRequest) -> torch.Tensor:
    """Those of the generated tokens."""
    tokens = torch.tensor(result.prompt_tokens + result.generated_tokens)
    logits = model(tokens[None, :-1], logits_to_keep=result.generated_length).logits[0]
    return logits.log_softmax(-1).gather(1, tokens[result.prompt_length :, None])[:, 0]


def reward(text: str) -> float:
    return len(text.split()) / max(1, len(text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--learning_rate", type=float, default=1e-5)
    flags = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), flags.learning_rate)
    with DynamicInferenceEngine.from_pretrained(flags.model, dtype="float32") as engine:
        for index in range(flags.rounds):
            params = [
                SamplingParams(num_tokens_to_generate=12, return_log_probs=True, skip_prompt_log_probs=True, seed=seed)
                for seed in range(index * flags.samples, (index + 1) * flags.samples)
            ]
            results = engine.generate(["The answer is"] * flags.samples, params)
            engine.sleep()  # the trainer gets the KV cache's memory

            rewards = torch.tensor([reward(result.generated_text) for result in results])
            distance = 0.0
            for result, advantage in zip(results, rewards - rewards.mean(), strict=True):
                log_probs = log_probs_of(model, result)
                (-advantage * log_probs.sum()).backward()
                distance = max(distance, (log_probs - torch.tensor(result.generated_log_probs)).abs().max().item())
            optimizer.step()
            optimizer.zero_grad()
            print(f"version {results[0].weights_version}: reward {rewards.mean():.3f}, log-probs within {distance:.1e}")

            engine.update_weights(model.state_dict().items())
            engine.wake_up()


if __name__ == "__main__":
    main()
