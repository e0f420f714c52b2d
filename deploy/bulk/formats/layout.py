"""What is known of a file before it is read."""

from dataclasses import dataclass
from pathlib import PurePath

from deploy.bulk.rows import folded

PROMPT_COLUMNS = ("messages", "prompt", "conversations", "conversation")  # the first that a row has is sent
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".arrow", ".feather", ".zip", ".zst", ".bz2", ".xz")
_BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".pq": "parquet", ".txt": "text"}


@dataclass(frozen=True)
class Layout:
    format: str = "jsonl"
    encoding: str | None = None
    header_line: int | None = None
    quoted_cells: bool = True
    # What the job reads of a row, which tells a header from a title. None is any of `PROMPT_COLUMNS`.
    columns: tuple[str, ...] | None = None
    reads_inside_columns: bool = False  # as the template `{answers[0]}` does

    def is_satisfied_by(self, names: list[str]) -> bool:
        present = set(map(folded, names))
        if self.columns is None:
            return not present.isdisjoint(PROMPT_COLUMNS) or {"custom_id", "body"} <= set(names)  # a batch file
        return any(present) and present.issuperset(map(folded, self.columns))

    def missing_column(self, names: list[str]) -> str:
        listed = ", ".join(repr(name[:40]) for name in names[:30]) or "none"
        if self.columns is None:
            return (
                f"no prompt, messages or conversations among the columns, which are: {listed}. "
                "Pick one with --prompt_column, or combine several with --prompt_template"
            )
        absent = [name for name in self.columns if folded(name) not in map(folded, names)]
        return f"no column is named {' or '.join(map(repr, absent))}; the columns are: {listed}"


def format_of_name(path: PurePath) -> str | None:
    return _BY_SUFFIX.get(PurePath(path.name.lower().removesuffix(".gz")).suffix)
