"""Sweeps and their reports, benchmarks and their baselines, and planning."""
