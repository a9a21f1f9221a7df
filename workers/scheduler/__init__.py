"""Which sequences run, and in which KV blocks. No torch here."""
