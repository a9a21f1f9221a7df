"""Reads GGUF files: their header as the files of a Hugging Face model, and their tensors as they are stored."""
