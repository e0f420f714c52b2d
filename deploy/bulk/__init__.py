"""Bulk generation: a file of rows in, every row out. See `docs/bulk.md`."""

from deploy.bulk.cli import main
from deploy.bulk.errors import BulkError
from deploy.bulk.job import run, run_async
from deploy.bulk.options import Options
from deploy.bulk.progress import FailedRowsError, Summary

__all__ = ["BulkError", "FailedRowsError", "Options", "Summary", "main", "run", "run_async"]
