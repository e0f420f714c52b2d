"""Conversations with tools and reasoning, in each model's own format: from messages to a prompt, and back."""

from engine.chat.calls import CallPiece
from engine.chat.parser import ReplyDelta, ReplyParser
from engine.chat.prompt import ChatPrompt
from engine.chat.request import ChatRequest
from engine.chat.template import ChatTemplate

__all__ = ["CallPiece", "ChatPrompt", "ChatRequest", "ChatTemplate", "ReplyDelta", "ReplyParser"]
