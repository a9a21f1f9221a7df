"""Drafts from text that is already known. No torch here."""
