"""The training loop, for any `Trainer`: collect, train, update the engines, evaluate, checkpoint.

There is one loop for synchronous and asynchronous training, and a killed run resumes from its newest checkpoint.
"""
