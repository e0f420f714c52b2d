"""What replicas gain, and how much one front can relay."""
