"""Hands a request from a replica that prefills to one that decodes."""
