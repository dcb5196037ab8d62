"""The checker, the benchmark, the pitfalls and the command line."""
