"""One file for each model family, over the shared layers."""
