"""The GPU backend: Triton kernels, CUDA graphs, and steps that overlap with their planning."""
