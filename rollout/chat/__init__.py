"""Converts chat messages to token ids and back: templates, special tokens, reasoning and tool calls.

It does no I/O, and never tokenizes sampled text again while the conversation keeps that turn. What it knows of a
template, it learns by rendering examples, and never from a model's name.
"""
