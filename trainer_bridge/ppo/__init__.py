"""The built-in trainer: the policy, packing, the optimizer, and FSDP2 workers in Ray actors.

Gradients are the same for any number of workers, packed or padded.
"""
