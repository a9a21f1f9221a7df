"""The HTTP server. Each protocol is a folder here. It knows nothing of Ray."""
