"""Badly behaved clients for `bench/serve.py --load`: ten times the connections that the server keeps, and
bodies of up to ten times the size that it takes. Each client starts over when it is answered or closed.

The load is bounded by the counts in CLIENTS and by its time. It gives the engine next to nothing to compute,
so whatever delays a stream meanwhile is the server's doing.
"""

import asyncio
import json
import os
import resource
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

MIB = 1 << 20
BLANKS = b" " * MIB
CHAT = "/v1/chat/completions"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@dataclass
class Link:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    key: str

    async def send(self, data: bytes, times: int = 1) -> None:
        for _ in range(times):
            self.writer.write(data)
            await self.writer.drain()
            await asyncio.sleep(0)

    async def head(self, size: int | None, key: str | None = None) -> None:
        """With no size, the body is chunked."""
        length = "Transfer-Encoding: chunked" if size is None else f"Content-Length: {size}"
        lines = [f"POST {CHAT} HTTP/1.1", "Host: localhost", f"x-api-key: {key or self.key}", length]
        await self.send("\r\n".join([*lines, "", ""]).encode())

    async def post(self, start: str, filler: bytes, times: int, end: str) -> None:
        await self.head(len(start) + len(filler) * times + len(end))
        await self.send(start.encode())
        await self.send(filler, times)
        await self.send(end.encode())

    async def dribble(self) -> None:
        while not self.reader.at_eof():
            await self.send(b" ")
            await asyncio.sleep(0.5)


Behaviour = Callable[[Link], Awaitable[None]]


async def idle(link: Link) -> None:
    pass


async def slow_headers(link: Link) -> None:
    await link.send(HEALTH[:-2] + b"X-Slow:")
    await link.dribble()


async def slow_body(link: Link) -> None:
    await link.head(2 * MIB)
    await link.dribble()


async def stalled_body(link: Link) -> None:
    await link.head(16 * MIB)
    await link.send(BLANKS, 15)


async def pipelining(link: Link) -> None:
    await link.send(HEALTH * 1000, 10_000)


async def keyless(link: Link) -> None:
    await link.head(16 * MIB, key="wrong")
    await link.send(BLANKS, 16)


async def oversized(link: Link) -> None:
    await link.head(640 * MIB)
    await link.send(BLANKS, 640)


async def oversized_in_chunks(link: Link) -> None:
    await link.head(None)
    await link.send(b"%x\r\n%s\r\n" % (MIB, BLANKS), 640)
    await link.send(b"0\r\n\r\n")


def long_prompt(mebibytes: int) -> Behaviour:
    async def send(link: Link) -> None:
        await link.post('{"messages":[{"role":"user","content":"', b"the " * (MIB // 4), mebibytes, '"}]}')

    return send


def many_objects(thousands: int) -> Behaviour:
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "stream": True}

    async def send(link: Link) -> None:
        await link.post(json.dumps(request)[:-1] + ',"unused":[', b"{}," * 1000, thousands, "{}]}")

    return send


# Each group has a process. In one, the senders would be so late with their headers as to count as idle.
CLIENTS: dict[str, list[tuple[Behaviour, int]]] = {
    "idle": [(idle, 2000), (slow_headers, 280)],
    "sending": [
        (slow_body, 200),
        (stalled_body, 10),
        (pipelining, 20),
        (keyless, 20),
        (oversized, 4),
        (oversized_in_chunks, 2),
        (long_prompt(4), 4),
        (long_prompt(15), 4),
        (long_prompt(60), 2),
        (many_objects(50), 8),
        (many_objects(250), 6),
    ],
}


async def visit(host: str, port: int, key: str, behave: Behaviour) -> str:
    """The first status that comes back on one connection, even while the client is still sending."""

    async def read_status(link: Link) -> str:
        with suppress(OSError):
            return (await link.reader.readline())[9:12].decode() or "closed"
        return "closed"

    try:
        link = Link(*await asyncio.open_connection(host, port), key)
    except OSError:
        return "closed"
    status = asyncio.create_task(read_status(link))
    try:
        with suppress(OSError):
            await behave(link)
        return await status
    finally:
        link.writer.transport.abort()


async def run_clients(group: str, host: str, port: int, key: str, seconds: float) -> Counter[str]:
    outcomes: Counter[str] = Counter()

    async def repeat(behave: Behaviour) -> None:
        while True:
            outcomes[await visit(host, port, key, behave)] += 1
            await asyncio.sleep(0.1)

    tasks = [asyncio.create_task(repeat(behave)) for behave, count in CLIENTS[group] for _ in range(count)]
    await asyncio.sleep(seconds)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    return outcomes


def run(group: str, host: str, port: int, key: str, seconds: float) -> Counter[str]:
    """Counts the statuses that came back, and the connections that were closed with none. It needs a process
    of its own, whose priority it lowers: real clients would not take the server's CPUs."""
    os.nice(10)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return asyncio.run(run_clients(group, host, port, key, seconds))
