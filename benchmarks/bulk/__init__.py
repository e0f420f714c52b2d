"""The bulk client against a stub server. Start with `python -m benchmarks.bulk --help`."""
