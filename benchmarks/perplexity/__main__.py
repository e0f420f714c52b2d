"""Perplexity of tideloop's weight formats beside llama.cpp's, on the same windows of a text."""

import argparse
import sys
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars
from tokenizers import Tokenizer

from benchmarks.harness.engines import ENGINES, LLAMACPP
from benchmarks.machine import describe_hardware
from benchmarks.models import CHAT_MODELS, model_folder
from benchmarks.models.shape import ModelShape
from benchmarks.perplexity.scores import Scores, Windows, score_with_llamacpp, score_with_tideloop
from benchmarks.report import ABSENT, table
from deploy.cli.arguments import positive_int

WINDOW_TOKENS = 512
OUR_FORMATS = ("bfloat16", "int8", "w8a8", "int4")
LLAMACPP_FORMATS = ("q8_0", "q4_0", "q4_k_m")
FORMATS = (*OUR_FORMATS, *LLAMACPP_FORMATS)


def choose_windows(tokens: list[int], count: int) -> Windows:
    """Spread evenly, so that a few windows stand for the whole text."""
    if count < 2:
        raise ValueError("--windows must be at least 2, to estimate the error")
    if len(tokens) < count * WINDOW_TOKENS:
        raise ValueError(f"the text has {len(tokens):,} tokens, and {count} windows need {count * WINDOW_TOKENS:,}")
    stride = len(tokens) // count
    return [tokens[index * stride : index * stride + WINDOW_TOKENS] for index in range(count)]


def render(all_scores: list[Scores], shape: ModelShape) -> str:
    """Each format is set against the first."""
    reference, weights = all_scores[0], shape.body_weights + shape.head_weights
    rows = [
        [
            scores.engine,
            scores.weight_format,
            f"{scores.weight_bytes / 1e6:,.0f}",
            f"{8 * scores.weight_bytes / weights:.2f}",
            f"{scores.perplexity:.3f}",
            ABSENT if scores is reference else "{:+.2%} ± {:.2%}".format(*scores.rise_over(reference)),
        ]
        for scores in all_scores
    ]
    return table(("Engine", "Format", "MB", "Bits per weight", "Perplexity", f"Over {reference.weight_format}"), rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", choices=CHAT_MODELS, default="135m")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="the first is the reference")
    parser.add_argument("--windows", type=positive_int, default=16, help=f"of {WINDOW_TOKENS} tokens each")
    arguments = parser.parse_args(argv)
    if set(arguments.formats) & set(LLAMACPP_FORMATS) and (missing := ENGINES[LLAMACPP].missing):
        parser.error(f"llama.cpp is not installed; {missing}, or choose --formats among {', '.join(OUR_FORMATS)}")
    try:
        text = arguments.text.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.text}: {error}")
    disable_progress_bars()
    folder = model_folder(arguments.model)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    try:
        windows = choose_windows(tokens, arguments.windows)
    except ValueError as error:
        parser.error(str(error))

    all_scores = []
    for weight_format in dict.fromkeys(arguments.formats):
        if weight_format in OUR_FORMATS:
            all_scores.append(score_with_tideloop(folder, weight_format, windows))
        else:
            all_scores.append(score_with_llamacpp(arguments.model, folder, weight_format, windows))
        print(f"{weight_format}: {all_scores[-1].perplexity:.3f}", file=sys.stderr)
    print(f"{describe_hardware()}\n")
    print(f"{arguments.model} on {len(windows)} windows of {WINDOW_TOKENS} tokens of {arguments.text.name}\n")
    print(render(all_scores, ModelShape.of(folder)))


if __name__ == "__main__":
    main()
