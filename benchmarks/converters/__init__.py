"""Programs that write a checkpoint in a peer's format: `SOURCE DESTINATION FORMAT`."""
