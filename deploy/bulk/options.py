"""A job's options. Each field is a keyword of `run` and, with its help, a flag of the command."""

# ruff: noqa: RUF009 (_option returns a dataclasses.field)

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

from deploy.bulk.rows import RESERVED_KEYS
from deploy.bulk.urls import parse_base_url, parse_triton_url

FilePath = str | os.PathLike[str]


def _option(default: Any, kind: type, help: str, low: float = -math.inf, high: float = math.inf, **more: Any) -> Any:
    return field(default=default, metadata={"kind": kind, "help": help, "low": low, "high": high, **more})


def _inference(default: Any, kind: type, help: str, low: float, high: float = math.inf) -> Any:
    return _option(default, kind, help, low, high, inference=True)


@dataclass(frozen=True, kw_only=True)
class Options:
    input_file: FilePath = _option(MISSING, Path, "JSONL or a JSON array, plain or gzip; - is standard input")
    output_file: FilePath = _option(MISSING, Path, "JSONL, one row per input row")
    skip_filled: bool = _option(False, bool, "resume: keep finished rows, and run the missing and failed ones")
    overwrite: bool = _option(False, bool, "delete earlier results")
    dry_run: bool = _option(False, bool, "print the first request; send and write nothing")
    max_samples: int = _option(-1, int, "run only this many rows; -1 is all", -1)
    num_chunks: int | None = _option(None, int, "split the input into this many contiguous slices", 1)
    chunk_id: int | None = _option(None, int, "the slice to run, from 0", 0)

    base_url: str | Sequence[str] = _option((), list, "OpenAI-compatible servers; several are balanced")
    triton_url: str | None = _option(None, str, "HOST:PORT of a tideloop Triton server's gRPC")
    engine: Any = None  # an engine, or a function that loads one if there are rows to run
    model: str | None = _option(None, str, "default: the server's only model; llm on Triton")
    api_key: str | None = _option(None, str, "default: $TIDELOOP_API_KEY; for --base_url, then $OPENAI_API_KEY")
    transport: str = _option("aiohttp", str, "the HTTP client", choices=("aiohttp", "httpx"))
    stream: bool = _option(False, bool, "stream the answers, which keeps a proxy from closing idle connections")

    prompt_config: FilePath | None = _option(None, Path, "a YAML file with a user and perhaps a system template")
    prompt_template: str | None = _option(None, str, "a user template, such as 'Translate: {text}'")
    prompt_format: str | None = _option(None, str, "insist on a template (ns) or on none", choices=("ns", "openai"))
    system_message: str | None = _option(None, str, "replaces or adds each row's system message")
    endpoint_type: str = _option(
        "auto", str, "auto continues a prompt as text, and sends the rest as chat", choices=("auto", "chat", "text")
    )

    tokens_to_generate: int | None = _inference(None, int, "the most new tokens for a row", 1)
    temperature: float = _inference(0.0, float, "0 is greedy", 0)
    top_k: int = _inference(-1, int, "-1 and 0 are off", -1)
    top_p: float = _inference(0.95, float, "1 is off", 0, 1)
    min_p: float = _inference(0.0, float, "0 is off", 0, 1)
    repetition_penalty: float = _inference(1.0, float, "1 is off", 1e-6)
    random_seed: int = _inference(0, int, "the seed of every request", -(2**63), 2**63 - 1)
    top_logprobs: int | None = _inference(None, int, "write log-probs, with this many alternatives", 0)
    timeout: float = _inference(14400.0, float, "seconds for one attempt, from when it is sent", 1e-3, 1e7)
    stop_phrase: str | Sequence[str] = _option((), list, "ends an answer, and is left out of it")
    response_format: Any = _option(None, object, "a JSON schema, its file, or a Pydantic model as MODULE:CLASS")
    prompt_cache_key: str | None = _option(None, str, "sent with each request; a template, such as '{document_id}'")
    extra_body: Mapping[str, Any] | None = _option(None, Mapping, "JSON of more request fields; null removes one")

    generation_key: str = _option("generation", str, "the output field for the answer")
    add_generation_stats: bool = _option(True, bool, "write token counts and times")
    postprocess: Callable[[dict[str, Any]], Any] | None = _option(
        None, object, "MODULE:FUNCTION or FILE.py:FUNCTION, called with each answered row"
    )
    postprocess_workers: int = _option(16, int, "rows in post-processing at once", 1, 4096)

    max_concurrent_requests: int = _option(512, int, "requests in flight", 1, 1_000_000)
    ramp_rate_per_sec: float = _option(4000.0, float, "how fast the first of those start", 1e-3)
    max_retries: int = _option(3, int, "further attempts after a reset, a timeout, 429 or 5xx", 0, 1000)
    max_consecutive_errors: int = _option(100, int, "stop when the server fails this many consecutive rows", 1)
    uvloop: bool = _option(True, bool, "run on uvloop")
    progress: bool = _option(True, bool, "show a progress bar")

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if option.metadata and value is not option.default:
                object.__setattr__(self, option.name, _checked(option.name, value, option.metadata))
        for is_wrong, problem in self._conflicts():
            if is_wrong:
                raise ValueError(problem)
        for url in self.base_url:
            parse_base_url(url)
        if self.triton_url:
            parse_triton_url(self.triton_url)

    @property
    def output_path(self) -> Path:
        path = Path(self.output_file)
        return path if self.chunk_id is None else path.with_stem(f"{path.stem}_chunk_{self.chunk_id}")

    def _conflicts(self) -> list[tuple[bool, str]]:
        targets = bool(self.base_url) + bool(self.triton_url) + (self.engine is not None)
        templates = (self.prompt_config is not None) + (self.prompt_template is not None)
        output = Path(self.output_file)
        return [
            (
                targets > 1 or (targets == 0 and not self.dry_run),
                "give exactly one of base_url, triton_url and hf_model_id_path (in Python, engine)",
            ),
            (self.skip_filled and self.overwrite, "skip_filled keeps earlier results and overwrite deletes them"),
            (self.max_samples == 0, "max_samples must be at least 1, or -1 for all rows"),
            ((self.num_chunks is None) != (self.chunk_id is None), "num_chunks and chunk_id go together"),
            ((self.chunk_id or 0) >= (self.num_chunks or 1), "chunk_id must be below num_chunks"),
            (templates > 1, "give only one of prompt_config and prompt_template"),
            (self.prompt_format == "ns" and not templates, "prompt_format ns needs prompt_config or prompt_template"),
            (self.prompt_format == "openai" and templates > 0, "prompt_format openai takes no template"),
            (self.endpoint_type == "text" and bool(self.system_message), "endpoint_type text has no system_message"),
            (self.postprocess is not None and not callable(self.postprocess), "postprocess must be a function"),
            (
                self.generation_key in {"", "error", "finish_reason", *RESERVED_KEYS},
                f"generation_key cannot be {self.generation_key!r}",
            ),
            (str(output) in ("-", ".") or output.suffix == ".gz", "output_file must name a plain JSONL file"),
            ("stream" in (self.extra_body or {}), "extra_body cannot set stream, which is an option of its own"),
            (
                not (self.engine is None or callable(self.engine) or hasattr(self.engine, "stream")),
                f"engine must be an engine, or a function that loads one, got {self.engine!r}",
            ),
        ]


def _checked(name: str, value: Any, rule: Mapping[str, Any]) -> Any:
    kind, low, high = rule["kind"], rule["low"], rule["high"]
    if kind is list:
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, list | tuple) or not all(isinstance(item, str) and item for item in items):
            raise ValueError(f"{name} must be a non-empty string or a list of them, got {value!r}")
        return tuple(items)
    accepted: Any = {float: int | float, Path: str | os.PathLike}.get(kind, kind)
    is_number = kind in (int, float)
    if not isinstance(value, accepted) or (is_number and isinstance(value, bool)):
        raise ValueError(f"{name} must be of type {kind.__name__}, got {value!r}")
    if is_number and not (low <= value <= high and value != math.inf):
        span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {span}, got {value!r}")
    if "choices" in rule and value not in rule["choices"]:
        raise ValueError(f"{name} must be one of {', '.join(rule['choices'])}, got {value!r}")
    return value
