"""Other tools' files: reading smolvm's, and writing for smolvm and for container tools."""
