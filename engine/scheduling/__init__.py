"""Which requests run in each step, and in which KV blocks. No tensors."""
