"""Machines that last: their disks at rest, their supervisors, and the clients of those."""
