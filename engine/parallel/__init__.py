"""Past one device: replicas, tensor parallelism, and their placement on Ray."""
