"""Benchmarks, each beside its best rival. docs/performance.md has the figures and the method."""
