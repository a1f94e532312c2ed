"""The benchmarks. Each gives a task to some contenders, and prints tables."""
