"""Times one call on texts of mixed length, for us and for each backend of sentence-transformers, all in float32.

Each backend first tries several batch sizes and keeps its best. Then the engines take turns, on new texts each round.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys

import numpy as np

from benchmarks.machine import describe_hardware
from benchmarks.peers import PRIVATE_ENVIRONMENT, peer_program, peers_folder, ready_marker, worker_environment
from benchmarks.prompts import CHAT, EDIT
from engine.models.files import MODEL_WEIGHTS, find_folder, read_json
from engine.models.task import is_cross_encoder

PEER = "sentence_transformers"
BACKENDS = ("torch", "openvino")
FEWEST_WORDS, MOST_WORDS = 4, 200


class Worker:
    def __init__(self, engine: str, model: str, task: str, stack: contextlib.ExitStack) -> None:
        python = sys.executable if engine == "tideloop" else str(peer_program(PEER))
        command = [python, "-m", "benchmarks.embeddings.worker", engine, model, task]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=worker_environment(None))
        self._process = stack.enter_context(process)
        self.engine, self.batch_size = engine, 32
        self.rates: list[float] = []

    def run(self, texts: list[str], batch_size: int | None = None) -> tuple[float, np.ndarray]:
        assert self._process.stdin and self._process.stdout
        job = {"texts": texts, "batch_size": batch_size or self.batch_size}
        print(json.dumps(job), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            sys.exit(f"the worker for {self.engine} ended")
        seconds, results = json.loads(line)
        return seconds, np.array(results)


def mixed_texts(count: int, seed: int) -> list[str]:
    """Runs of real prose, whose lengths are spread evenly on a log scale, in random order."""
    words, generator = " ".join([*EDIT, *CHAT]).split(), random.Random(seed)
    lengths = np.geomspace(FEWEST_WORDS, MOST_WORDS, count).round().astype(int).tolist()
    generator.shuffle(lengths)
    starts = [generator.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def install_peer() -> None:
    subprocess.run([sys.executable, "-m", "venv", peers_folder() / PEER], check=True)
    for program, *arguments in (
        ("pip", "install", "sentence-transformers[openvino]", "openvino-telemetry"),
        ("opt_in_out", "--opt_out"),
    ):
        subprocess.run([peer_program(PEER, program), *arguments], env={**os.environ, **PRIVATE_ENVIRONMENT}, check=True)
    ready_marker(PEER).touch()


def compare(flags: argparse.Namespace) -> None:
    folder = find_folder(flags.model, MODEL_WEIGHTS)
    task = "rerank" if is_cross_encoder(read_json(folder / "config.json")) else "embed"
    with contextlib.ExitStack() as stack:
        ours, *peers = workers = [Worker(name, str(folder), task, stack) for name in ("tideloop", *flags.backends)]
        for worker in workers:
            worker.run(mixed_texts(16, seed=-1))
        for peer in peers:
            trial = mixed_texts(flags.texts, seed=0)
            peer.batch_size = min((peer.run(trial, size)[0], size) for size in flags.batch_sizes)[1]
        differences = dict.fromkeys(peers, 0.0)
        for index in range(flags.rounds):
            texts, results = mixed_texts(flags.texts, seed=1 + index), {}
            for worker in workers[:: -1 if index % 2 else 1]:
                seconds, results[worker] = worker.run(texts)
                worker.rates.append(len(texts) / seconds)
            for peer in peers:
                differences[peer] = max(differences[peer], np.abs(results[peer] - results[ours]).max())
    print(f"{flags.model}, {flags.texts} texts, {flags.rounds} rounds, {describe_hardware()}")
    print(f"tideloop: {_spread(ours.rates, 1)} texts/s")
    for peer in peers:
        ratios = [own / other for own, other in zip(ours.rates, peer.rates, strict=True)]
        print(
            f"sentence-transformers on {peer.engine}, batches of {peer.batch_size}: {_spread(peer.rates, 1)} texts/s; "
            f"we are {_spread(ratios, 2)} times as fast, and differ by at most {differences[peer]:.1e}"
        )


def _spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    parser.add_argument("--install", action="store_true", help="install the peer into its own environment, and stop")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="or a cross-encoder")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=(4, 8, 16, 32), help="for the peer to try")
    flags = parser.parse_args()
    if flags.install:
        install_peer()
    elif not ready_marker(PEER).exists():
        parser.error("sentence-transformers is not installed; run this with --install first")
    else:
        compare(flags)


if __name__ == "__main__":
    main()
