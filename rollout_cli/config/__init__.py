"""The training config: its schema, its files and overrides, and its help text.

Keys are the fields of the specs that they set. An unknown key or a bad value is refused before anything starts.
"""
