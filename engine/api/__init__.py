"""What callers hold: the two engines, streams, futures and the step API."""
