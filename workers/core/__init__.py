"""The types that every part of an engine shares. No torch here."""
