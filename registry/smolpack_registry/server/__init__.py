"""A small registry: the distribution API over OCI layout folders. docs/serving.md is the guide."""
