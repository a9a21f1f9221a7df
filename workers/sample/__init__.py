"""From logits to the accepted tokens, and to all that the host hears of a step."""
