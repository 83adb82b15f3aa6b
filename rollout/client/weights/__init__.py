"""Weight updates, and sleep: what happens while the pool holds requests.

A transport only moves the weights. Pausing, draining, verifying and admitting are the same for all transports, so
after a checked update a replica serves only if its logprobs matched the trainer's.
"""
