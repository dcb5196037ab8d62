"""Judges an output against the reference, a few boxes of positions at a time."""
