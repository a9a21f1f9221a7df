"""Grows a step's draft trees on the device."""
