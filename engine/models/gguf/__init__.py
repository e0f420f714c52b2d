"""Reads llama.cpp's GGUF files as Hugging Face checkpoints. Only `naming` and `stacking` are quick to import."""
