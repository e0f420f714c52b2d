"""Embedding models and cross-encoders: one pass over a whole text gives a vector or a score."""
