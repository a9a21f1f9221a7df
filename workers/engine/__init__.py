"""The step, and how an engine is built."""
