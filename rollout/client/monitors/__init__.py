"""Background tasks that watch the replicas: for faults, and for speed.

They judge by what an engine computes, and report to the `ReplicaPool`, which alone acts on a replica's state.
"""
