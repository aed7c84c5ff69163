"""Conversations as tokens: the model's chat template, and tool calls in its replies."""
