"""Requests whose right answers are known, from an engine that runs each alone and caches nothing."""

import random
from dataclasses import dataclass

from engine import DynamicInferenceEngine, SamplingParams

WORDS = ["tide", "loop", "harbour", "über", "潮", "🌊", "anchor", "rope,", "gull.", "salt\n", "keel", "1984"]
SCHEMA = {"type": "array", "items": {"enum": ["ebb", "flood", "潮"]}, "maxItems": 4}
SCHEMA_TOKENS = 48
BULK_TOKENS = 12


@dataclass(frozen=True)
class Case:
    prompt: str
    max_tokens: int
    temperature: float
    seed: int
    text: str
    chat_text: str
    json_text: str
    bulk_text: str


def known_cases(model, count=120):
    draw = random.Random(0)
    openings = ["", *(" ".join(draw.choices(WORDS, k=40)) for _ in range(3))]  # for the prefix cache
    options = {"device": "cpu", "max_batch_size": 1, "prefix_cache_bytes": 0, "num_threads": 1}
    with DynamicInferenceEngine.from_pretrained(model, **options) as engine:
        return [_solve(engine, draw, draw.choice(openings), seed) for seed in range(count)]


def _solve(engine, draw, opening, seed):
    prompt = opening + " ".join(draw.choices(WORDS, k=draw.randint(1, 30)))
    length = draw.choices([1, 6, 20, 160], [2, 8, 8, 1])[0]
    sampling = {"temperature": draw.choice([0.0, 1.0]), "seed": seed}
    chat = engine.tokenizer.apply_chat_template([{"role": "user", "content": prompt}])
    plain = SamplingParams(num_tokens_to_generate=length, **sampling)
    guided = SamplingParams(num_tokens_to_generate=SCHEMA_TOKENS, json_schema=SCHEMA, **sampling)
    bulk = SamplingParams(num_tokens_to_generate=BULK_TOKENS, temperature=0)
    results = engine.generate([prompt, chat, chat, chat], [plain, plain, guided, bulk])
    assert [result.error for result in results] == [None] * 4
    return Case(prompt, length, *sampling.values(), *(result.generated_text for result in results))
