"""Keys, signatures, and the rules that join them to a bundle. Nothing here does I/O."""
