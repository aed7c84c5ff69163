"""Prompt in, scored group out."""
