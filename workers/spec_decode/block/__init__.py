"""Block drafters: DFlash and those built on it. One pass over a block of masks drafts every level of a tree."""
