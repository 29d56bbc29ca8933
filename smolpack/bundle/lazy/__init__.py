"""Lets a machine run before its bundle has arrived. Start at `fetching.py`."""
