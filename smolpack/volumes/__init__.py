"""The file server that shares host folders with a guest, over FUSE."""
