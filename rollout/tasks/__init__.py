"""Tasks: reading them, finding their prompts, and the order in which a stream issues them.

A task is a plain mapping, the same whichever format held it. A bad file is refused whole, naming the row.
"""
