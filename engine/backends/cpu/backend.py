"""Runs each step in one call to the C++ decoder, without the GIL."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engine import host
from engine.backends.cpu import _native  # type: ignore[attr-defined]
from engine.backends.cpu.instruction_set import choose_instruction_set
from engine.backends.cpu.packing import description, formats, pack, pack_lora
from engine.backends.protocol import Batch
from engine.models.architecture import Architecture, CacheLayout
from engine.models.lora import Lora
from engine.models.weights import DecoderWeights
from engine.sampling.rows import Sampled, SamplingRows

DRAFT_PRECISION = "int5"


class CpuBackend:
    name = "cpu"

    def __init__(self, shape: Architecture, dtype: str, quantization: str | None, num_threads: int | None) -> None:
        self._shape = shape
        self._precision = quantization or dtype
        self._instruction_set = choose_instruction_set()
        # Where both 16-bit formats are widened, float16 costs the same and has three more bits of precision.
        widened = dtype == "bfloat16" and not _native.multiplies_bfloat16(self._instruction_set)
        self._cache_format = _native.Format["float16" if widened else dtype]
        self._threads = num_threads or host.usable_cores()
        self._draft_model: DecoderWeights | None = None
        self._machine: Any = None
        self._weights: Any = None
        self._staged: Any = None
        self._adapters: dict[int, Any] = {}
        self._adapter_format = _native.Format.float32 if self._precision == "float32" else _native.Format.float16
        self._decoder: Any = None
        self._draft_weights: Any = None
        self._draft_decoder: Any = None
        threads = "1 thread" if self._threads == 1 else f"{self._threads} threads"
        self.description = f"cpu ({self._instruction_set}, {self._precision}, {threads})"
        native_shape = description(shape)
        self.weight_bytes: int = _native.weight_bytes(native_shape, formats(self._precision))
        self.kept_share = 0.0
        self.copy_bytes: int = _native.weight_bytes(native_shape, formats(DRAFT_PRECISION))
        self.attention_balance = shape.active_parameters / (2 * len(shape.layers) * shape.num_heads * shape.head_size)
        self._lay_out_cache((shape, shape.cache_layout))

    def load_weights(self, source: DecoderWeights, /) -> None:
        machine, draft = _native.Machine(self._instruction_set, self._threads), self._draft_model
        weights, self.kept_share = pack(machine, self._shape, self._precision, source)
        self._draft_weights = draft and pack(machine, self._draft_shape(draft), DRAFT_PRECISION, draft).weights
        self._machine, self._weights, self.weight_bytes = machine, weights, weights.bytes()

    def stage_weights(self, source: DecoderWeights, /) -> None:
        self._staged = pack(self._machine, self._shape, self._precision, source).weights

    def commit_weights(self, adopt: bool, /) -> None:
        if adopt:
            self._weights = self._staged
            self._draft_weights = self._draft_model and self._draft_weights  # a copy is built again when it is needed
        self._staged = None

    def use_adapters(self, adapters: Mapping[int, Lora], /) -> None:
        self._adapters = {
            key: self._adapters.get(key) or pack_lora(self._machine, self._shape, self._adapter_format, lora)
            for key, lora in adapters.items()
        }

    def release_weights(self) -> None:
        self._adapters = {}
        self._machine = self._weights = self._draft_weights = None

    def free_memory(self) -> int:
        return host.free_memory()

    def allocate_cache(self, num_blocks: int) -> None:
        decoders = [
            _native.Decoder(self._machine, weights, description(layout), self._cache_format, num_blocks)
            for weights, layout in zip((self._weights, self._draft_weights), self._layouts, strict=False)
        ]
        self._decoder, self._draft_decoder = decoders[0], decoders[-1]

    def release_cache(self) -> None:
        self._decoder = self._draft_decoder = None

    def step(self, batch: Batch, rows: SamplingRows) -> Sampled:
        out = Sampled.empty(rows, self._shape.vocab_size)
        self._decoder.step(self._weights, batch, rows, out, self._adapters_of(batch))
        return out

    def use_draft_model(self, source: DecoderWeights) -> None:
        """Both models share one block table, and a draft model may start late, so no window frees its blocks."""
        self._draft_model = source
        shapes = self._shape, source.architecture
        self._lay_out_cache(*((shape, CacheLayout.of([0] * len(shape.layers))) for shape in shapes))

    def prepare_draft(self) -> bool:
        if self._draft_weights is None:
            self._draft_weights = _native.Weights(self._machine, description(self._shape), formats(DRAFT_PRECISION))
        if self._draft_weights.is_complete():
            return True
        self._draft_weights.copy_part(self._weights)
        return False

    def draft_step(self, batch: Batch, rows: SamplingRows) -> Sampled:
        out = Sampled.empty(rows, self._shape.vocab_size)
        self._draft_decoder.step(
            self._draft_weights, batch, rows, out, [] if self._draft_model else self._adapters_of(batch)
        )
        return out

    def _adapters_of(self, batch: Batch) -> list[Any]:
        return [self._adapters[key] if key else None for key in batch.adapters.tolist()]

    def _lay_out_cache(self, *models: tuple[Architecture, CacheLayout]) -> None:
        self._layouts = [layout for _, layout in models]
        self.cache_windows = self._layouts[0].windows
        self.block_bytes: int = sum(_native.block_bytes(*description(model), self._cache_format) for model in models)

    def _draft_shape(self, source: DecoderWeights) -> Architecture:
        return replace(source.architecture, vocab_size=self._shape.vocab_size)
