"""Many engines behind one, in processes or on Ray."""
