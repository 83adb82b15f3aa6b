"""The rewards that ship with the package. A task without a usable answer is an error, never a score of 0."""
