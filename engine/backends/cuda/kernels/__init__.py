"""Triton kernels, each behind a thin launcher. With TRITON_INTERPRET=1 set before import, they run on a CPU."""
