"""From a checkpoint to logits."""
