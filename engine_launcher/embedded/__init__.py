"""A small transformers server, on CPU or CUDA, that speaks the compact protocol and vLLM's control routes.

It has its own scheduler because transformers' continuous batching has one seed for all requests.
"""
