"""Writes bundles to a store, sending only the chunks that it lacks. Start at `pushing.py`."""
