"""Each benchmark measures its peer in the same run: `python -m benchmarks.NAME`."""
