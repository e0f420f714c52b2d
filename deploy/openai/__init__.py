"""An OpenAI-compatible HTTP API that calls an engine directly."""

from deploy.openai.server import OpenAIServer

__all__ = ["OpenAIServer"]
