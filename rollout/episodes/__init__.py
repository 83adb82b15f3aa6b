"""Runs agents on tasks, records their tokens as trajectories, and schedules them into training steps.

Every sampled token is in exactly one row, after the context that it was sampled in. An episode's failure stays in
that episode, and gives it no reward.
"""
