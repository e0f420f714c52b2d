"""The model in plain transformers. It shares no code with the engine, so their faults cannot cancel."""

import argparse
import math
from collections.abc import Sequence
from typing import Any, NamedTuple


class Scores(NamedTuple):
    prompt_length: int
    log_probs: list[float]  # of each token of the answer
    best_log_probs: list[float]  # of the likeliest token in its place


class Reference:
    def __init__(self, flags: argparse.Namespace) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        model, trust = flags.hf_model_id_path, {"trust_remote_code": flags.trust_remote_code}
        own, tokenizer = trust | {"revision": flags.revision}, flags.tokenizer_id_path or model
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            tokenizer, **(own if tokenizer == model else trust)
        )
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=flags.torch_dtype, **own)
        if flags.hf_peft_model_id_path is not None:
            from peft import PeftModel

            self._model = PeftModel.from_pretrained(self._model, flags.hf_peft_model_id_path)
        self._model.to(flags.device).eval().requires_grad_(False)

    def score(self, prompt: str, answer: Sequence[int]) -> Scores:
        """Follows the server's own tokens, so that one near tie does not spoil every later comparison."""
        ids = self._tokenizer(prompt, return_tensors="pt").input_ids.to(self._model.device)
        length = ids.shape[1]
        if max(answer) >= self._model.get_input_embeddings().weight.shape[0]:
            return Scores(length, [-math.inf] * len(answer), [0.0] * len(answer))
        whole = ids.new_tensor([[*ids[0].tolist(), *answer[:-1]]])
        log_probs = self._model(whole).logits[0, length - 1 :].float().log_softmax(-1)
        return Scores(length, log_probs[range(len(answer)), answer].tolist(), log_probs.amax(-1).tolist())
