"""The run folder: its layout, its identity for resuming, and its trajectories in Parquet.

Files are written whole or not at all, nothing is pickled, and folders from earlier releases keep opening.
"""
