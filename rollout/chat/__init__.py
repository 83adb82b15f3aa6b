"""Chat on top of token ids: messages, templates, tools, and the OpenAI-compatible endpoint."""
