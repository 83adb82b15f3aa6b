"""Keeps a process responsive and stoppable.

Pacing, supervision of the user's coroutines, garbage collection, signals and scratch folders.
"""
