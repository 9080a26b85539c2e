"""Mixed requests from several threads: good ones, abandoned ones, slow ones and malformed ones.

Every answer that is read to its end must be the reference's. `make soak` runs many more, under sanitizers.
"""

import contextlib
import json
import os
import random
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

from wire import APIS, case_body, check_case, events, finish

REQUESTS = int(os.environ.get("SLUICE_SOAK_REQUESTS", "150"))


def mutated(rng, value):
    """With one value somewhere inside replaced by one of another kind."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice([None, True, -1, 1e300, 2**70, "", "\0", "tool", [], [None], [[]], {}, {"type": 1}])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = value.copy()
    changed[key] = mutated(rng, value[key])
    return changed


def ask(server, rng, api, case):
    status, payload = server.call(api.path, case_body(api, case, stream=rng.random() < 0.5))
    assert status == 200, payload
    check_case(api.read(payload), case)


def read_slowly(server, rng, api, case):
    connection = server.send(api.path, case_body(api, case, stream=True))
    stream = []
    for event in events(connection.getresponse()):
        stream.append(event)
        time.sleep(rng.random() * 0.01)
    connection.close()
    check_case(api.read(stream), case)


def write_slowly(server, rng, api, case):
    def chunks(data):
        for start in range(0, len(data), 100):
            time.sleep(rng.random() * 0.005)
            yield data[start : start + 100]

    connection = server.send(api.path, chunks(json.dumps(case_body(api, case)).encode()))
    check_case(api.read(finish(connection)[1]), case)


def leave(server, rng, api, case):
    connection = server.send(api.path, case_body(api, case, stream=rng.random() < 0.5))
    time.sleep(rng.choice([0, 0.001, 0.02, 0.1, 0.4]) * rng.random())
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", rng.randrange(2), 0))
    connection.close()


def leave_while_writing(server, rng, api, case):
    body = json.dumps(case_body(api, case))
    request = f"POST {api.path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(rng.choice([request[: rng.randrange(len(request))], rng.randbytes(200) + b"\r\n\r\n"]))


def send_broken_json(server, rng, api, case):
    data = json.dumps(case_body(api, case)).encode()
    status, payload = server.call(api.path, data[: rng.randrange(len(data))])
    assert status == 400 and api.error_message(payload)


def send_wrong_types(server, rng, api, case):
    body = mutated(rng, case_body(api, case, max_tokens=2, stream=rng.random() < 0.5))
    if isinstance(body, dict):
        body["stream_options"] = {"include_usage": True}  # which reading a reply needs
    status, payload = server.call(api.path, json.dumps(body).encode())
    assert status in (200, 400) and (api.read(payload) if status == 200 else api.error_message(payload))


def look_at_the_engine(server, rng, api, case):
    status, payload = server.call("/page/status")
    assert status == 200 and (payload["survey"] is None or payload["survey"]["tiers"] == "0" * 24)


def test_soak(serve, cases):
    server = serve("--parallel", 3, "-c", 512)
    behaviours = [
        ask,
        read_slowly,
        write_slowly,
        leave,
        leave_while_writing,
        send_broken_json,
        send_wrong_types,
        look_at_the_engine,
    ]

    def run(seed):
        rng = random.Random(seed)
        (behaviour,) = rng.choices(behaviours, [6, 2, 1, 5, 1, 2, 3, 2])
        (case,) = rng.choices(cases, [1 if case["tools"] else 3 for case in cases])
        behaviour(server, rng, rng.choice(APIS), case)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(run, range(REQUESTS)))
    server.wait_for(running=0)
    counts = server.metrics()
    assert counts['requests_total{outcome="failed"}'] == 0
    assert all(
        counts[f'requests_total{{outcome="{how}"}}'] > 0 for how in ("completed", "cancelled", "refused")
    )


def test_a_crowd_with_little_memory_and_then_a_stop(serve, cases):
    """More connections and larger bodies than fit, so that some are closed, and are open at the exit."""
    server = serve("-c", 512, "--ram", "700M")
    api = APIS[0]

    def crowd(seed):
        rng = random.Random(seed)
        body = json.dumps(case_body(api, cases[0], stream=True)).encode() + b" " * rng.choice(
            [0, 1 << 20, 3 << 20]
        )
        request = f"POST {api.path} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        client = socket.create_connection(("127.0.0.1", server.port), 0.5)
        with contextlib.suppress(OSError):
            client.sendall(rng.choice([b"", request[:20], request[:-1], request]))
        return client

    with ThreadPoolExecutor(32) as threads, contextlib.ExitStack() as clients:
        for client in threads.map(crowd, range(REQUESTS // 2)):
            clients.enter_context(client)
        assert server.call("/health")[0] == 200
        server.stop()
