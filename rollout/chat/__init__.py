"""Conversations as tokens: the model's chat template, and the reasoning and tool calls in its replies."""
