"""Weights without files: snapshots in shared memory, their checksums, and their broadcast between nodes.

Engines import this package in their own environments, so it imports nothing else of ours. Nothing here is public.
"""
