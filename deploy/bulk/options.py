"""A job's options. Each field is a keyword of `run` and, with its help, a flag of the command."""

import codecs
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from deploy.bulk.formats.layout import UNSUPPORTED_SUFFIXES, format_of_name
from deploy.bulk.rows import RESERVED_KEYS
from deploy.bulk.urls import parse_base_url, parse_triton_url
from engine.coerce import FLOAT32_MAX, as_bool, check_fields, integer, number, one_of

FilePath = os.PathLike[str] | str
MAX_SAMPLES_PER_ROW = 128
CHOICES = {
    "input_format": ("auto", "json", "jsonl", "csv", "tsv", "parquet", "text"),
    "output_format": ("auto", "json", "jsonl", "csv", "tsv", "parquet"),
    "transport": ("aiohttp", "httpx"),
    "prompt_format": ("ns", "openai"),
    "endpoint_type": ("auto", "chat", "text"),
}


class _DefaultInt(int):
    """Equal to the number, and yet told apart from the same number given by the user."""


class _DefaultFloat(float):
    """As `_DefaultInt`."""


def _instance(kind: Any, description: str, name: str, value: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be {description}, got {value!r}")
    return value


def _texts(name: str, value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) and item for item in items):
        raise ValueError(f"{name} must be a non-empty string or a list of them, got {value!r}")
    return tuple(items)


def _encoding(name: str, value: Any) -> str:
    try:
        "".encode(codecs.lookup(value).name)  # refuses a codec that is not for text
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"{name} must name a text encoding, such as cp1252, got {value!r}") from None
    return value


def _choice(name: str, value: Any) -> str:
    return one_of(*CHOICES[name])(name, value)


_text = partial(_instance, str, "text")
_path = partial(_instance, str | os.PathLike, "a path")
_mapping = partial(_instance, Mapping, "a mapping")
_function = partial(_instance, Callable, "a function")
_at_least = partial(integer, high=2**63 - 1)


@dataclass(frozen=True, kw_only=True)
class Options:
    input_file: Annotated[FilePath, _path, "JSON, CSV, TSV, Parquet or text, plain or gzip; - is standard input"]
    output_file: Annotated[FilePath, _path, "one row per input row: .csv, .tsv, .parquet, or else JSON lines"]
    input_format: Annotated[str, _choice, "auto goes by the file's start and its extension"] = "auto"
    output_format: Annotated[str, _choice, "auto goes by the extension; json is one array"] = "auto"
    input_encoding: Annotated[str | None, _encoding, "of an input that is not in Unicode, such as cp1252"] = None
    header_line: Annotated[int | None, integer(1, 10_000), "the line with a CSV or TSV file's column names"] = None
    quoted_cells: Annotated[bool, as_bool, "quotes around a CSV or TSV cell are not part of it"] = True
    skip_filled: Annotated[bool, as_bool, "resume: keep finished rows, and run the missing and failed ones"] = False
    overwrite: Annotated[bool, as_bool, "delete earlier results"] = False
    dry_run: Annotated[bool, as_bool, "print the first request; send and write nothing"] = False
    max_samples: Annotated[int, _at_least(-1), "run only this many rows; -1 is all"] = -1
    num_chunks: Annotated[int | None, _at_least(1), "split the input into this many contiguous slices"] = None
    chunk_id: Annotated[int | None, _at_least(0), "the slice to run, from 0"] = None

    base_url: Annotated[str | Sequence[str], _texts, "OpenAI-compatible servers; several are balanced"] = ()
    triton_url: Annotated[str | None, _text, "HOST:PORT of a tideloop Triton server's gRPC"] = None
    engine: Any = None  # an engine, or a function that loads one if there are rows to run
    model: Annotated[str | None, _text, "default: the server's only or default model; llm on Triton"] = None
    api_key: Annotated[str | None, _text, "default: $TIDELOOP_API_KEY; for --base_url, then $OPENAI_API_KEY"] = None
    transport: Annotated[str, _choice, "the HTTP client"] = "aiohttp"
    stream: Annotated[bool, as_bool, "stream the answers, which keeps a proxy from closing idle connections"] = False

    prompt_config: Annotated[FilePath | None, _path, "a YAML file with a user and perhaps a system template"] = None
    prompt_template: Annotated[str | None, _text, "a user template, such as 'Translate: {text}'"] = None
    prompt_column: Annotated[str | None, _text, "the column or field with the prompt or the messages"] = None
    prompt_format: Annotated[str | None, _choice, "require a template (ns) or forbid one (openai)"] = None
    system_message: Annotated[str | None, _text, "replaces or adds each row's system message"] = None
    endpoint_type: Annotated[str, _choice, "auto continues a prompt as text, and sends the rest as chat"] = "auto"

    tokens_to_generate: Annotated[int | None, _at_least(1), "the most new tokens for a row"] = None
    temperature: Annotated[float, number(0, FLOAT32_MAX), "0 is greedy"] = _DefaultFloat(0)
    top_k: Annotated[int, _at_least(-1), "-1 and 0 are off"] = _DefaultInt(-1)
    top_p: Annotated[float, number(0, 1), "1 is off"] = _DefaultFloat(0.95)
    min_p: Annotated[float, number(0, 1), "0 is off"] = _DefaultFloat(0)
    repetition_penalty: Annotated[float, number(1e-6, FLOAT32_MAX), "1 is off"] = _DefaultFloat(1)
    random_seed: Annotated[int, _at_least(-(2**63)), "the seed of every request"] = _DefaultInt(0)
    n: Annotated[int | None, integer(1, MAX_SAMPLES_PER_ROW), "samples for each row"] = None
    top_logprobs: Annotated[int | None, _at_least(0), "write log-probs, with this many alternatives"] = None
    timeout: Annotated[float, number(1e-3, 1e7), "seconds for one attempt, and for post-processing a row"] = 14400.0
    stop_phrase: Annotated[str | Sequence[str], _texts, "ends an answer, and is left out of it"] = ()
    response_format: Annotated[Any, None, "a JSON schema, its file, or a Pydantic model as MODULE:CLASS"] = None
    prompt_cache_key: Annotated[str | None, _text, "sent with each request; a template, such as '{document_id}'"] = None
    extra_body: Annotated[Mapping[str, Any] | None, _mapping, "JSON of more request fields; null removes one"] = None
    row_settings: Annotated[bool | None, as_bool, "a row's max_tokens, temperature and so on set its request"] = None

    generation_key: Annotated[str, _text, "the output field for the answer"] = "generation"
    add_generation_stats: Annotated[bool, as_bool, "write token counts and times"] = True
    postprocess: Annotated[
        Callable[[dict[str, Any]], Any] | None, _function, "MODULE:FUNCTION or FILE.py:FUNCTION, for each answered row"
    ] = None
    postprocess_workers: Annotated[int, integer(1, 4096), "rows in post-processing at once"] = 16

    max_concurrent_requests: Annotated[int, integer(1, 1_000_000), "requests in flight"] = 512
    ramp_rate_per_sec: Annotated[float, number(1e-3, FLOAT32_MAX), "how fast the first of those start"] = 4000.0
    max_retries: Annotated[int, integer(0, 1000), "further attempts after a reset, a timeout, 429 or 5xx"] = 3
    max_consecutive_errors: Annotated[int, _at_least(1), "stop when the server fails this many consecutive rows"] = 100
    uvloop: Annotated[bool, as_bool, "run on uvloop"] = True
    progress: Annotated[bool, as_bool, "show a progress bar"] = True

    def __post_init__(self) -> None:
        check_fields(self, Options)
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

    @property
    def written_format(self) -> str:
        named = format_of_name(Path(self.output_file)) if self.output_format == "auto" else self.output_format
        return "jsonl" if named in (None, "text") else str(named)

    def given(self, name: str) -> Any:
        """A sampling option's value, or None if it was left to its default."""
        value = getattr(self, name)
        return None if isinstance(value, _DefaultInt | _DefaultFloat) else value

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
            (templates > 0 and self.prompt_column is not None, "give only one of prompt_column and a template"),
            (self.prompt_format == "ns" and not templates, "prompt_format ns needs prompt_config or prompt_template"),
            (self.prompt_format == "openai" and templates > 0, "prompt_format openai takes no template"),
            (self.endpoint_type == "text" and bool(self.system_message), "endpoint_type text has no system_message"),
            (
                self.generation_key in {"", "error", "finish_reason", *RESERVED_KEYS},
                f"generation_key cannot be {self.generation_key!r}",
            ),
            (str(output) in ("-", ".") or output.suffix == ".gz", "output_file must name a plain file"),
            (
                self.output_format == "auto" and output.suffix.lower() in UNSUPPORTED_SUFFIXES,
                f"output_file cannot be {output.suffix}: use .jsonl, .csv, .tsv or .parquet, or give output_format",
            ),
            ("stream" in (self.extra_body or {}), "extra_body cannot set stream, which is an option of its own"),
            (
                not (self.engine is None or callable(self.engine) or hasattr(self.engine, "stream")),
                f"engine must be an engine, or a function that loads one, got {self.engine!r}",
            ),
        ]
