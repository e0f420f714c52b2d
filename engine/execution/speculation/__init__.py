"""Drafts are guesses at a request's next tokens. A step samples after each, and keeps those that it drew itself."""
