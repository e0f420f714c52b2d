"""Runs one engine in its own environment: `python -m benchmarks.embeddings.worker ENGINE MODEL TASK`.

Each line of input is a JSON job, and each line of output its seconds and results.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks.machine import usable_cores

QUERY = "Which passage explains what went wrong, and what should be done about it?"

Run = Callable[[list[str], int], Any]  # takes the texts and a batch size


def tideloop(model: str, task: str) -> Run:
    from engine import DynamicInferenceEngine

    engine = DynamicInferenceEngine.from_pretrained(model, device="cpu", dtype="float32")
    if task == "rerank":
        return lambda texts, _: [score for _, score in sorted(engine.rerank(QUERY, texts))]
    return lambda texts, _: engine.embed(texts)


def sentence_transformers(model: str, task: str, backend: str) -> Run:
    import sentence_transformers
    import torch

    torch.set_num_threads(usable_cores())
    settings: dict[str, Any] = {"dtype": torch.float32}
    if backend == "openvino":  # by default it computes in bfloat16 where it can
        settings = {"ov_config": {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": usable_cores()}}
    kind = sentence_transformers.CrossEncoder if task == "rerank" else sentence_transformers.SentenceTransformer
    peer = kind(model, device="cpu", backend=backend, model_kwargs=settings)
    if task == "rerank":
        return lambda texts, size: peer.predict([(QUERY, text) for text in texts], batch_size=size)
    return lambda texts, size: peer.encode(texts, batch_size=size)


def main(engine: str, model: str, task: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print stays out of the replies
    run = tideloop(model, task) if engine == "tideloop" else sentence_transformers(model, task, engine)
    for job in map(json.loads, sys.stdin):
        start = time.perf_counter()
        results = run(job["texts"], job["batch_size"])
        seconds = time.perf_counter() - start
        print(json.dumps([seconds, results], default=lambda array: array.tolist()), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
