"""Serves a decoder that has no file here through transformers' own model, with our attention and our products."""
