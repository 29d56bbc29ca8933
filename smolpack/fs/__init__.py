"""File trees, and the filesystems that we write from them. Nothing is unpacked on the host."""
