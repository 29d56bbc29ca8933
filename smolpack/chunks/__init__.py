"""Chunks, index pages, tables and parts. Bytes go in and values come out."""
