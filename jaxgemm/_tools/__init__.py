"""Measuring, tuning, benchmarks and the command line."""
