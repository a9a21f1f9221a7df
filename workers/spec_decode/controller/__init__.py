"""Decides how many drafts a step verifies, from measured costs. No torch here."""
