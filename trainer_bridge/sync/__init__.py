"""Brings a trainer's weights to the engines: by shared memory, by broadcast or as files, and always checked."""
