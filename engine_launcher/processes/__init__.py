"""Starts engine servers as process groups, and cleans up after them.

Processes and scratch folders end with their owner, even if that is killed.
"""
