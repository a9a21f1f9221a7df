"""Requests and events that belong to no protocol. The HTTP APIs, `LLM` and `outrider generate` all come through here."""
