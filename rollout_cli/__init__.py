"""The `rollout` command. Nothing here is a Python API."""
