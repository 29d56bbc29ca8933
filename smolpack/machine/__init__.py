"""A bundle, running: its disks, its users and its processes."""
