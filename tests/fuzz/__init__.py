"""Damaged input for the parsers that are ours. `FUZZ_SCALE=50` runs fifty times as many cases."""
