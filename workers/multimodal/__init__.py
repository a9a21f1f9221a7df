"""Images: from their bytes to the states that stand in for their placeholder tokens."""
