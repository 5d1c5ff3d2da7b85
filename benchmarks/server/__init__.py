"""Benchmarks of `serve-engine`."""
