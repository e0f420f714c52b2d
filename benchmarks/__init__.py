"""Side-by-side measurements of tideloop and its peers. Start with `python -m benchmarks --help`."""
