"""Reading, writing and copying a running machine's files."""
