"""Runs in llama.cpp's environment: given `FOLDER WEIGHT_FORMAT`, turns JSON windows of tokens into log-probs."""

import json
import sys
from pathlib import Path

from benchmarks.runners.llamacpp_runner import LlamaCppRunner


def main(folder: str, weight_format: str) -> None:
    runner = LlamaCppRunner(Path(folder), weight_format, "cpu")
    json.dump([runner.score(window) for window in json.load(sys.stdin)], sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
