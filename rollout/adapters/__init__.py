"""Other projects' servers, as tools and environments. A config names one by a prefix."""

MCP, OPENENV = "mcp:", "openenv:"
