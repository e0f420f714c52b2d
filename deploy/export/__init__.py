"""Writes a model in another format. See `docs/megatron.md`."""

from deploy.export.cli import main
from deploy.export.destination import ExportError
from deploy.export.formats import export

__all__ = ["ExportError", "export", "main"]
