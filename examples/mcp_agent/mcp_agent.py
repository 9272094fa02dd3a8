"""Does what an agent's host does: lists the MCP tools, works in a sandbox, and gets an image."""

import asyncio
import base64
import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

CODE = """
from matplotlib import pyplot
pyplot.plot(squares)
pyplot.show()
print("plotted")
"""


async def main() -> None:
    server = StdioServerParameters(
        command=os.environ.get("SANDBOX_SUPERVISOR_BIN", "sandbox-supervisor"),
        args=["mcp", *sys.argv[1:]],
        env={name: value for name, value in os.environ.items() if name.startswith("HUMANWORK_")},
    )
    async with Client(server) as client:
        listed = await client.list_tools()
        print("tools:", ", ".join(sorted(tool.name for tool in listed.tools)))
        handle = (await client.call_tool("open_sandbox", {})).structured_content
        await client.call_tool("python", {**handle, "code": "squares = [n * n for n in range(10)]"})
        result = await client.call_tool("python", {**handle, "code": CODE, "timeout_seconds": 240})
        await client.call_tool("close_sandbox", handle)
    for block in result.content:
        if block.type == "text":
            print(block.text)
        elif block.type == "image":
            Path("plot.png").write_bytes(base64.b64decode(block.data))
            print(f"saved an {block.mime_type} as plot.png")


if __name__ == "__main__":
    asyncio.run(main())
