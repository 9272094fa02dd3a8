"""Does what an agent's host does: lists the MCP tools, runs code, and gets an image back."""

import asyncio
import base64
import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

CODE = """
from matplotlib import pyplot
pyplot.plot([n * n for n in range(10)])
pyplot.savefig("squares.png")
print("plotted")
"""


async def main() -> None:
    server = StdioServerParameters(
        command=os.environ.get("SANDBOX_SUPERVISOR_BIN", "sandbox-supervisor"),
        args=["mcp", "--profile", "python", *sys.argv[1:]],
        env={name: value for name, value in os.environ.items() if name.startswith("HUMANWORK_")},
    )
    async with Client(server) as client:
        listed = await client.list_tools()
        print("tools:", ", ".join(sorted(tool.name for tool in listed.tools)))
        result = await client.call_tool("run_code", {"code": CODE, "timeout_seconds": 240})
    for block in result.content:
        if block.type == "text":
            print(block.text)
        elif block.type == "image":
            Path("plot.png").write_bytes(base64.b64decode(block.data))
            print(f"saved an {block.mime_type} as plot.png")


if __name__ == "__main__":
    asyncio.run(main())
