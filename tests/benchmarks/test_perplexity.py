from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.models import RANDOM_MODELS
from benchmarks.models.random_checkpoint import write_random_checkpoint
from benchmarks.perplexity.__main__ import choose_windows, main, render
from benchmarks.perplexity.scores import Scores, score_with_tideloop

TINY = RANDOM_MODELS["tiny"]


def test_windows_are_spread_over_the_text_and_do_not_overlap() -> None:
    windows = choose_windows(list(range(3000)), 3)
    assert [(window[0], window[-1]) for window in windows] == [(0, 511), (1000, 1511), (2000, 2511)]
    with pytest.raises(ValueError, match="has 1,000 tokens, and 2 windows need 1,024"):
        choose_windows(list(range(1000)), 2)


def test_perplexity_agrees_with_transformers_loss(tmp_path: Path) -> None:
    write_random_checkpoint(TINY, tmp_path, "cpu")
    windows = torch.randint(TINY.vocabulary, (2, 12))
    loss = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32")(windows, labels=windows).loss
    scores = score_with_tideloop(tmp_path, "bfloat16", windows.tolist())
    assert scores.log_probs.shape == (2, 11)
    assert scores.perplexity == pytest.approx(loss.exp().item(), rel=2e-3)


def test_a_format_is_set_against_the_first_window_by_window() -> None:
    weights, log_probs = TINY.body_weights + TINY.head_weights, -np.log([[2.0, 2.0], [8.0, 8.0]])
    exact = Scores("tideloop", "bfloat16", 2 * weights, log_probs)
    rounded = Scores("llama.cpp", "q4_0", weights * 9 // 16, log_probs - [[0.1], [0.3]])
    assert "| 4.50 | 4.886 | +22.14% ± 12.21% |" in " ".join(render([exact, rounded], TINY).split())


@pytest.mark.parametrize(
    ("weight_format", "message"), [("q4_0", "llama.cpp is not installed"), ("int8", "cannot read")]
)
def test_what_cannot_be_scored_is_refused(monkeypatch, tmp_path, capsys, weight_format, message) -> None:
    monkeypatch.setenv("TIDELOOP_PEERS", str(tmp_path))
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path / "absent.txt"), "--formats", weight_format])
    assert message in capsys.readouterr().err
