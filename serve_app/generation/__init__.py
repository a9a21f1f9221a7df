"""Requests and events that belong to no protocol. The HTTP APIs, `LLM` and `generate` all come through here."""
