"""`storage.dump`: named tensors from any process, kept as Zarr arrays."""
