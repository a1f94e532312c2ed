"""The benchmarks. Each gives a job to some contenders, and prints tables."""
