"""Embeddings and reranking beside sentence-transformers."""
