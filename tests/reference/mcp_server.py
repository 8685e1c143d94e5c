"""A server made with MCP's own SDK. With `--port` it speaks HTTP, and otherwise stdio."""

import os
import sys
import time

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("tools", log_level="CRITICAL")


@server.tool()
def add(amount: int) -> str:
    """Adds ten."""
    if amount < 0:
        raise ToolError("too small")
    time.sleep(0.2)
    return str(amount + 10)


@server.tool()
def misbehave(how: str) -> str:
    """Does as it is told."""
    if how == "crash":
        os._exit(1)
    if how == "hang":
        time.sleep(3600)
    return "x" * int(how)


if "--port" in sys.argv:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[-1]))
else:
    server.run()
