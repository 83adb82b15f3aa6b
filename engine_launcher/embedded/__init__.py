"""The embedded engine: a small transformers server, on CPU or CUDA, with continuous batching and a prefix cache.

It speaks the compact protocol and vLLM's control routes. Logprobs are those of the sampled distribution, and each
request has its own random numbers. That is why it has its own scheduler: transformers' continuous batching has one
seed for all requests.
"""
