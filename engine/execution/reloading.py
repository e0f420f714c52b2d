"""Opens other weights for a backend. They may differ from the first, but not in what the cache and limits suit."""

from dataclasses import dataclass

from engine.errors import ModelLoadError
from engine.models.checkpoint import Checkpoint
from engine.models.weights import DecoderWeights, missing_from_decoder


@dataclass(frozen=True)
class OpenedModel:
    checkpoint: Checkpoint
    weights: Checkpoint | DecoderWeights  # what the backend loaded from it

    def weights_like(self, other: Checkpoint) -> Checkpoint | DecoderWeights:
        weights: Checkpoint | DecoderWeights = other
        change = None
        if isinstance(self.weights, DecoderWeights) and not (change := missing_from_decoder(other)):
            weights = DecoderWeights(other)
        old, new = self.weights.settings(), weights.settings()
        if change := change or next((name for name in old if new.get(name, old[name]) != old[name]), None):
            raise ModelLoadError(f"{other.name} now holds another architecture, which needs a new engine: see {change}")
        return weights

    def reread(self) -> Checkpoint | DecoderWeights:
        old = self.checkpoint
        return self.weights_like(Checkpoint(old.model, old.options, dict(old.paths)))
