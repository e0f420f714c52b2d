"""The native CPU backend. Its C++ is in `native/`."""
