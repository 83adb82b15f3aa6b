"""Ray: connecting to a cluster, placing replicas, and the actor and supervisor of each.

A cluster that is started here listens on loopback only.
"""
