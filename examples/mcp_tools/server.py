"""An MCP server with one tool. Rollbook starts a copy for each episode."""

from mcp.server import MCPServer

STOCK = {"lamp": 12, "chair": 40, "desk": 3, "mug": 85, "clock": 7, "rug": 21}
server = MCPServer("warehouse", log_level="ERROR")


@server.tool()
def stock(item: str) -> int:
    """Count how many of an item the warehouse has."""
    return STOCK.get(item, 0)


if __name__ == "__main__":
    server.run()
