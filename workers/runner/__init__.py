"""Runs one scheduler output on one device."""
