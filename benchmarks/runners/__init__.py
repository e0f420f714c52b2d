"""One adapter per engine. Each is imported only by a worker, in that engine's own environment."""
