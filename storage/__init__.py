from storage.errors import InputError, RunError

__all__ = ["InputError", "RunError"]
