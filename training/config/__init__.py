"""A run's settings: every key, and how recipes and overrides become a checked `Config`."""
