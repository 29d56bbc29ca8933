"""The command: parse, call the API, print."""
