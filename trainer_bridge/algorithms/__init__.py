"""Advantages and losses, as functions of tensors that know nothing of models or workers.

Losses are per token and weighted over the whole minibatch, so splitting it into microbatches changes no result.
"""
