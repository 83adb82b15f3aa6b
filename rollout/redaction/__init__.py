"""The keys that this process knows, and their removal from whatever is written."""
