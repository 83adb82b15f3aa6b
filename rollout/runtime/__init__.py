"""Keeps a process responsive and stoppable: pacing, supervision of the user's coroutines, signals and scratch folders.

It knows nothing of engines or episodes.
"""
