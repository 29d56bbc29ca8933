"""Bundles: their config, the library that holds them, and moving them to and from stores."""
