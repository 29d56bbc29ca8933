"""Reads and compares the files of bundles, without booting them. Start at `opening.py`."""
