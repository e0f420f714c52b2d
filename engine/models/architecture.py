"""The one description of a decoder. The Python decoder and the C++ decoder are both built from it."""

import math
from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto

import torch

MAX_CACHE_PADDING = 0.1  # the share of a sequence's blocks that groups with too few layers may leave unused


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # it turns twice as many of a head's numbers, from the first on
    scale: float


@dataclass(frozen=True)
class LengthScaling:
    """Multiplies a query by `1 + rate * log(1 + position // period)`."""

    rate: float
    period: int


class QkNorm(Enum):
    """What the RMS norm of the queries, and that of the keys, is taken over."""

    NONE = auto()
    HEAD = auto()
    PROJECTION = auto()


@dataclass(frozen=True)
class Attention:
    window: int  # for sliding attention, how many positions a token sees, itself included; 0 for full attention
    rope: Rope | None
    qk_norm: QkNorm
    scale: float  # of the scores
    soft_cap: float = 0  # unless 0, a scaled score becomes `soft_cap * tanh(score / soft_cap)`
    sinks: bool = False  # whether each head has a learned score that joins the softmax and has no value
    length_scaling: LengthScaling | None = None


@dataclass(frozen=True)
class Activation:
    """`gate * sigmoid(slope * gate + cubic * gate**3) * (up + up_offset)`, with gate and |up| clamped to `limit`."""

    slope: float = 1
    cubic: float = 0
    limit: float = math.inf
    up_offset: float = 0


SILU = Activation()
TANH_GELU = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True)
class DenseMlp:
    size: int

    @property
    def sizes(self) -> list[int]:
        return [self.size]


@dataclass(frozen=True)
class Experts:
    """A mixture of MLPs, of which a router picks `per_token`, weighted by the softmax of its logits."""

    size: int  # of each
    count: int
    per_token: int
    normalized: bool = True  # whether that softmax is over the picked experts alone
    shared_size: int = 0  # of one more MLP that every token takes, weighted by the sigmoid of one more logit

    @property
    def sizes(self) -> list[int]:
        return [self.size] * self.count + [self.shared_size] * (self.shared_size > 0)


@dataclass(frozen=True)
class Layer:
    """Each part is added to the residual stream."""

    attention: Attention
    mlp: DenseMlp | Experts


@dataclass(frozen=True)
class CacheLayout:
    """Layers with one window form groups. A group has its own blocks, so it can free those behind its window.

    A sequence's block table takes turns among the groups: entry `index * len(windows) + group`.
    """

    windows: tuple[int, ...]  # of each group; 0 keeps every block
    layers_per_block: int
    groups: tuple[int, ...]  # of each layer
    slots: tuple[int, ...]  # each layer's place in a block

    @classmethod
    def of(cls, layer_windows: list[int]) -> "CacheLayout":
        """As few groups as possible, since each makes the tables longer."""
        counts, room = Counter(layer_windows), len(layer_windows) * (1 + MAX_CACHE_PADDING)
        sizes = range(max(counts.values()), 0, -1)
        size = next(size for size in sizes if sum(-(-count // size) * size for count in counts.values()) <= room)
        places = [(window, *divmod(layer_windows[:at].count(window), size)) for at, window in enumerate(layer_windows)]
        groups = sorted({place[:2] for place in places})
        return cls(
            windows=tuple(window for window, _ in groups),
            layers_per_block=size,
            groups=tuple(groups.index(place[:2]) for place in places),
            slots=tuple(slot for *_, slot in places),
        )


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_epsilon: float
    tied_head: bool
    layers: tuple[Layer, ...]
    activation: Activation = SILU
    pre_norm: bool = True  # whether each part of a layer has an RMS norm before it
    post_norm: bool = False  # and one after it
    embedding_scale: float = 1
    residual_scale: float = 1  # of what each part adds
    logit_soft_cap: float = 0

    @property
    def parameters(self) -> int:
        embeddings = (1 if self.tied_head else 2) * self.vocab_size
        mlps = sum(sum(layer.mlp.sizes) for layer in self.layers)
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_size * len(self.layers)
        return (embeddings + attention + 3 * mlps) * self.hidden_size

    @property
    def active_parameters(self) -> int:
        """Without the experts that a token does not take."""
        mixtures = (layer.mlp for layer in self.layers if isinstance(layer.mlp, Experts))
        return self.parameters - 3 * self.hidden_size * sum((mlp.count - mlp.per_token) * mlp.size for mlp in mixtures)

    @property
    def cache_layout(self) -> CacheLayout:
        """Worked out anew on each call."""
        return CacheLayout.of([layer.attention.window for layer in self.layers])

    def kv_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """Of one group of layers."""
        return 2 * self.cache_layout.layers_per_block * tokens * self.num_kv_heads * self.head_size * dtype.itemsize
