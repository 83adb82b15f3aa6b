"""Benchmarks, run as `python -m benchmarks.NAME`. Each measures its baseline in the same run."""
