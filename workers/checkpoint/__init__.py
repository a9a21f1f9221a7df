"""A model's files on disk, and what they say."""
