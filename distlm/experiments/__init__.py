"""This package drives training: single runs, sweeps, reports, benchmarks and the paper's table."""
