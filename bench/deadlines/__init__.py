"""Benchmarks of deadlines and of the forecast."""
