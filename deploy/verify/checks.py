"""What must hold of a server's greedy answers."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from deploy.triton_client import Connect, TritonClient
from deploy.triton_client.client import Values
from deploy.verify.reference import Reference

CALLS_AT_ONCE = 16
CANCEL_TIMEOUT_S = 15
# The tolerance is for a mean. One token's rounding error can be several times that.
WORST_OVER_MEAN = 3
_GREEDY = {"temperature": 0, "ignore_eos": True}


class Verdict(NamedTuple):
    name: str
    passed: bool
    detail: str


@dataclass
class GreedyOutput:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    prompt_length: int = 0


class Checks:
    def __init__(self, connect: Connect, prompts: Sequence[str], length: int, tolerance: float) -> None:
        self._connect = connect
        self._prompts = list(prompts)
        self._length = length
        self._tolerance = tolerance
        self._alone = dict(zip(prompts, asyncio.run(self._ask_all(prompts)), strict=True))

    def run(self, reference: Reference) -> Iterator[Verdict]:
        yield from self._against(reference)
        streamed = asyncio.run(self._ask_all(self._prompts, stream=True))
        yield self._equal_to_alone("streamed equals unary", self._prompts, streamed)
        load = self._prompts * -(-CALLS_AT_ONCE // len(self._prompts))
        yield self._equal_to_alone("loaded equals alone", load, asyncio.run(self._ask_all(load, CALLS_AT_ONCE)))
        yield asyncio.run(self._cancel())

    def _against(self, reference: Reference) -> Iterator[Verdict]:
        errors: list[float] = []
        behind_best: list[float] = []
        other_lengths = 0
        for prompt, answer in self._alone.items():
            scores = reference.score(prompt, answer.tokens)
            other_lengths += scores.prompt_length != answer.prompt_length
            errors += (abs(ours - theirs) for ours, theirs in zip(answer.log_probs, scores.log_probs, strict=True))
            behind_best += (best - own for best, own in zip(scores.best_log_probs, scores.log_probs, strict=True))
        equal = behind_best.count(0)
        wrong = sum(not gap <= WORST_OVER_MEAN * self._tolerance for gap in behind_best)
        detail = f"{equal} are transformers' choice, {len(behind_best) - equal - wrong} near ties, {wrong} wrong"
        if other_lengths:
            detail += f"; {other_lengths} prompts are tokenized differently"
        yield Verdict("tokens", not wrong and not other_lengths, detail)
        mean = fmean(errors)
        yield Verdict("log-probs", mean <= self._tolerance, f"mean error {mean:.4f}, at most {self._tolerance:g}")

    def _equal_to_alone(self, name: str, prompts: Sequence[str], answers: Sequence[GreedyOutput]) -> Verdict:
        pairs = [(self._alone[prompt], answer) for prompt, answer in zip(prompts, answers, strict=True)]
        same = sum(first == second for first, second in pairs)
        close = sum(self._differ_by_rounding(first, second) for first, second in pairs if first != second)
        detail = f"{same} identical, {close} within rounding, {len(pairs) - same - close} different"
        return Verdict(name, same + close == len(pairs), detail)

    def _differ_by_rounding(self, first: GreedyOutput, second: GreedyOutput) -> bool:
        """Only the `cpu` backend promises the same bits in any batch. Answers may part at a near tie."""
        for index in range(min(len(first.tokens), len(second.tokens))):
            if abs(first.log_probs[index] - second.log_probs[index]) > WORST_OVER_MEAN * self._tolerance:
                return False
            if first.tokens[index] != second.tokens[index]:
                return True
        return (first.tokens, first.text) == (second.tokens, second.text)

    async def _cancel(self) -> Verdict:
        name, endless = "cancel frees the slot", {**_GREEDY, "max_tokens": 2**31 - 1}
        async with self._connect() as client:
            before = await self._engine_stats(client)
            async with aclosing(client.generate(self._prompts[0], endless, stream=True)) as replies:
                await anext(replies)
            cancelled = time.monotonic()
            while (after := await self._engine_stats(client))["running"] > before["running"]:
                if time.monotonic() > cancelled + CANCEL_TIMEOUT_S:
                    return Verdict(name, False, f"{after['running']} still running; is anybody else using the server?")
                await asyncio.sleep(0.05)
        # A request that ran to the end of the context would have freed its slot too.
        steps = after["steps"] - before["steps"]
        if steps >= after["max_seq_len"] - self._alone[self._prompts[0]].prompt_length:
            return Verdict(name, False, f"the request ran on for all its {steps} steps")
        return Verdict(name, True, f"within {time.monotonic() - cancelled:.2f} s")

    async def _engine_stats(self, client: TritonClient) -> dict[str, Any]:
        replies = client.generate(self._prompts[0], {"max_tokens": 1}, return_engine_stats=True)
        (stats,) = [json.loads(reply["engine_stats"]) async for reply in replies]
        return stats

    async def _ask_all(self, prompts: Sequence[str], at_once: int = 1, stream: bool = False) -> list[GreedyOutput]:
        answers: list[GreedyOutput] = []
        async with self._connect() as client:
            for start in range(0, len(prompts), at_once):
                calls = (self._ask(client, prompt, stream) for prompt in prompts[start : start + at_once])
                answers += await asyncio.gather(*calls)
        return answers

    async def _ask(self, client: TritonClient, prompt: str, stream: bool) -> GreedyOutput:
        parameters = {**_GREEDY, "max_tokens": self._length, "logprobs": 0}
        outputs: Values = {"exclude_input_in_output": True, "return_logprobs": True, "return_num_input_tokens": True}
        answer = GreedyOutput()
        async for reply in client.generate(prompt, parameters, stream=stream, **outputs):
            answer.text += reply["text_output"]
            answer.prompt_length = reply["num_input_tokens"]
            for position in json.loads(reply["logprobs"]):
                token, entry = next(iter(position.items()))
                answer.tokens.append(int(token))
                answer.log_probs.append(entry["logprob"])
        return answer
