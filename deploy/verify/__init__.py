"""Checks a running server against transformers: `python -m deploy.verify --hf_model_id_path MODEL`."""
