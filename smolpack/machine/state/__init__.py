"""Checkpoints and forks: freezing a machine's disks, and storing what has changed."""
