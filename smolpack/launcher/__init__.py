"""Starts QEMU, and talks to the guest. It knows of files and disks, not of bundles."""
