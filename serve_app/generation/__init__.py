"""What every way in shares, between a caller's input and the engine's requests."""
