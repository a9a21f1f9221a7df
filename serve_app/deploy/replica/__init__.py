"""A replica's side of Ray: placing its ranks, starting them and watching them."""
