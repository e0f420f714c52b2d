"""One step of the model: plan, run, record."""
