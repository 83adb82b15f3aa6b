"""Many engines as one client: routing, retries, health checks and weight updates.

A request survives an engine's crash, abort or update with every token that had arrived. Only `ReplicaPool` changes
a replica's state, and only serving replicas get requests.
"""
