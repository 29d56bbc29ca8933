"""An SSH server that runs on the host, and reaches the guest in the same way as `exec`."""
