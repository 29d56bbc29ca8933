"""Moving one bundle's workspace and home folders onto another. `assemble.py` is the way in."""
