"""Reading and writing the trainer's state. Each worker holds its shard of it, and at most about one whole layer."""
