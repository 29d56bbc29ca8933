"""Serves the connections that the filter diverts for a credential, a proxy or a name check."""
