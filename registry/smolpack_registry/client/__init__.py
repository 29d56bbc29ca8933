"""A registry's client, which is slow to import. Start at `repository.py`."""
