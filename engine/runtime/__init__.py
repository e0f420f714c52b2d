"""The engine thread, and the life of a request on it."""
