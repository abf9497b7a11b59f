"""Benchmarks: suites of cases, and the runner that checks and times their contenders."""
