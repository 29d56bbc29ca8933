"""Machines in a Kubernetes cluster. Each is a volume, and a Job while it is in use."""
