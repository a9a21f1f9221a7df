"""`outrider doctor` and `outrider check-config`."""
