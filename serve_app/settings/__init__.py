"""Flags, config files and keys."""
