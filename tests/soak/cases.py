"""Requests whose right answers are known, from engines that run each alone, and never cache, guess or update."""

import random
from dataclasses import dataclass, field

from engine import DynamicInferenceEngine, SamplingParams
from tests.soak.checkpoints import ADAPTERS, WEIGHTS

WORDS = ["tide", "loop", "harbour", "über", "潮", "🌊", "anchor", "rope,", "gull.", "salt\n", "keel", "1984"]
SCHEMA = {"type": "array", "items": {"enum": ["ebb", "flood", "潮"]}, "maxItems": 4}
SCHEMA_TOKENS = 48
_LENGTHS = (20, 160, 6, 20, 6, 20, 1, 6, 20, 6, 20, 6, 20, 6, 20, 6, 1)


@dataclass(frozen=True, eq=False)
class Case:
    prompt: str
    max_tokens: int
    temperature: float
    seed: int
    forms: tuple[str, ...]
    answers: dict = field(default_factory=dict, repr=False)  # by form, weights and adapter

    @property
    def tells_models_apart(self):
        """Whether an answer from other weights, or with another adapter, is always another text."""
        texts = {(form, text) for (form, _, _), text in self.answers.items()}
        return len(texts) == len(self.answers)


def known_cases(folder, count):
    """Those of every length and form, and the short ones for the dense phase."""
    draw = random.Random(0)
    openings = ["", *(_words(draw, 30, 30) for _ in range(3))]  # for the prefix cache
    varied = [
        Case(
            draw.choice(openings) + _words(draw, 1, 25), length, draw.choice([0.0, 1.0]), seed, ("text", "chat", "json")
        )
        for seed, length in zip(range(count), _LENGTHS * count, strict=False)
    ]
    short = [
        Case(_words(draw, 1, 3), draw.choice([1, 1, 2, 3]), draw.choice([0.0, 1.0]), seed, ("text", "chat"))
        for seed in range(4 * count)
    ]
    options = {"device": "cpu", "max_batch_size": 1, "prefix_cache_bytes": 0, "num_threads": 1, "speculation": "off"}
    options |= {"tokenizer": str(folder / WEIGHTS[0]), "lora_adapters": {name: str(folder / name) for name in ADAPTERS}}
    for weights in WEIGHTS:
        with DynamicInferenceEngine.from_pretrained(str(folder / weights), **options) as engine:
            for case in (*varied, *short):
                _solve(engine, weights, case)
    return varied, [case for case in short if case.tells_models_apart]


def _words(draw, fewest, most):
    return " ".join(draw.choices(WORDS, k=draw.randint(fewest, most)))


def _solve(engine, weights, case):
    chat = engine.tokenizer.apply_chat_template([{"role": "user", "content": case.prompt}])
    keys = [(form, weights, adapter) for form in case.forms for adapter in (None, *ADAPTERS)]
    prompts = [case.prompt if form == "text" else chat for form, _, _ in keys]
    params = [
        SamplingParams(
            num_tokens_to_generate=SCHEMA_TOKENS if form == "json" else case.max_tokens,
            json_schema=SCHEMA if form == "json" else None,
            temperature=case.temperature,
            seed=case.seed,
            lora_name=adapter,
        )
        for form, _, adapter in keys
    ]
    for key, result in zip(keys, engine.generate(prompts, params), strict=True):
        assert result.error is None, result.error
        case.answers[key] = result.generated_text
