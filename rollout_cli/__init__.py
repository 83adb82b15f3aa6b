"""The `rollout` command: configs, the wiring of the other three packages, loggers and the viewer.

Configs, tasks and rewards are checked before anything starts. Nothing here is a Python API.
"""
