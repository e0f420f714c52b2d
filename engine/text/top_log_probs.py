"""Top log-probs keyed by text, for the formats that have no token ids."""

from collections.abc import Iterable


def best_by_text(best_first: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Where two tokens have one text, the likelier is kept."""
    top: dict[str, float] = {}
    for text, log_prob in best_first:
        top.setdefault(text, log_prob)
    return top
