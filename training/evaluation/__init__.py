"""Held-out scores of a run's models, during training or apart from it."""
