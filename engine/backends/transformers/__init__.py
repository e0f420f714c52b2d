"""Runs the models outside our decoder through transformers, under the same scheduler."""
