"""The CPU back end: chooses each step's method and blocking, and runs it."""
