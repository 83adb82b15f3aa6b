"""Converts chat messages to token ids and back: templates, tool schemas and tool calls.

It does no I/O, and never tokenizes sampled text again while the conversation keeps that turn.
"""
