"""`smolpack mcp`: a machine as tools for a coding agent."""
