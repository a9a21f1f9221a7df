"""`outrider bench`."""
