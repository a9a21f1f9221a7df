"""A rank's process: its actor, its loop and its connections."""
