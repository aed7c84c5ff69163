"""Text-to-SQL against a small SQLite database."""
