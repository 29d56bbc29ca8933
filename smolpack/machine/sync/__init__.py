"""Brings the edits in a machine's copy of a volume back to the host. See docs/sync.md."""
