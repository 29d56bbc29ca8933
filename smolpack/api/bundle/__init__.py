"""`smolpack.Bundle`, and finding, pulling and pushing bundles."""
