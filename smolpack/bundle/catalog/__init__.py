"""Lists and prunes the checkpoints of a machine or a repository. Start at `checkpoints.py`."""
