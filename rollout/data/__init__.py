"""Prompts: where their rows come from, how a row becomes a prompt, and the order in which they are drawn."""
