"""The parts of a forward and backward pass: packing rows, attention within a pack, and logprobs."""
