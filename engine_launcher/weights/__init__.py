"""Stages weight folders for launched engines: copies them, unties their embeddings, and ships them to other nodes.

Engines read the fleet's own copy, so a trainer may delete its export, and nodes need no shared file system.
"""
