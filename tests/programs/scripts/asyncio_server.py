"""A server and its clients in one event loop, on loopback. The argument is each client's requests."""

import asyncio
import json
import sys


def render(request):
    return json.dumps({"id": request["id"], "rows": [{"n": n, "text": str(n) * 4} for n in range(40)]})


async def serve(reader, writer):
    while line := await reader.readline():
        writer.write(render(json.loads(line)).encode() + b"\n")
        await writer.drain()
    writer.close()


async def client(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for number in range(int(sys.argv[1])):
        writer.write(b'{"id": %d}\n' % number)
        json.loads(await asyncio.wait_for(reader.readline(), 60))
    writer.close()


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    await asyncio.gather(*(client(server.sockets[0].getsockname()[1]) for _ in range(20)))


asyncio.run(main())
