"""The forward pass of each family."""
