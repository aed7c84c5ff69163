"""Rollbook beside its peers. `python -m benchmarks --help` lists the benchmarks, and docs/benchmarks.md the figures."""
