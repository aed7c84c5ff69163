"""Dask: clusters, roles on devices, worker groups, admission and failure detection. Rollbook's own machinery."""

__all__: list[str] = []
