"""ext4: formatting it, reading it, and scrubbing it of deleted files."""
