"""A study trains or times many models: a sweep and its report, a benchmark, or the paper's table."""
