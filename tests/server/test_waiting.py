"""Loading, queueing, leaving and stopping."""

import contextlib
import fcntl
import http.client
import json
import os
import signal
import socket
import struct
import subprocess

import pytest
from wire import APIS, CHAT, HANG_SECONDS, MESSAGES, QUESTION, environment, events, finish, wait_until

CANCELLED = 'requests_total{outcome="cancelled"}'
LONG_PROMPT = "a " * 30000  # which no test waits for


@pytest.fixture
def server(serve, puppet):
    return serve(model=puppet.path)


def occupy(server, puppet, api=CHAT, stream=False):
    """Sends a request that runs until its connection is closed."""
    connection = server.send(api.path, api.body("Hi", stream=stream, **puppet.drones()))
    server.wait_for(running=1)
    return connection


def hang_up(connection, reset):
    if reset:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def test_the_port_answers_while_loading(sluice_path, demo_path):
    """A full pipe for its log holds the server between binding and loading."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    read_end, write_end = os.pipe()
    os.write(write_end, bytes(fcntl.fcntl(write_end, fcntl.F_GETPIPE_SZ)))
    command = [sluice_path, "serve", "-m", demo_path, "--device", "cpu", "--port", str(port)]
    process = subprocess.Popen(command, stderr=write_end, env=environment())

    def call(path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=HANG_SECONDS)
        with contextlib.suppress(ConnectionRefusedError):
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            return finish(connection)

    try:
        assert wait_until(lambda: call("/health")) == (503, {"status": "loading"})
        status, payload = call(MESSAGES.path, MESSAGES.body(QUESTION))
        assert status == 503 and "loading" in MESSAGES.error_message(payload)
        assert call("/v1/messages/count_tokens", MESSAGES.body(QUESTION)) == (200, {"input_tokens": 17})
        assert set(call("/page/status")[1]) == {"version", "started", "model"} and call("/")[0] == 200
        os.read(read_end, 1 << 20)
        wait_until(lambda: call("/health") == (200, {"status": "ok"}))
    finally:
        process.kill()
        process.wait()
        os.close(read_end)
        os.close(write_end)


def test_a_stalled_stream_has_headers_and_heartbeats(serve, puppet):
    """In the queue, in prefill, and while the engine runs but has nothing that may be sent."""
    server = serve("--parallel", 2, model=puppet.path)
    hidden = {"thinking": {"type": "adaptive", "display": "omitted"}, "stream": True, **puppet.drones()}
    connections = [(MESSAGES, server.send(MESSAGES.path, MESSAGES.body("Hi", **hidden)))]
    connections.append((CHAT, server.send(CHAT.path, CHAT.body(LONG_PROMPT, stream=True))))
    server.wait_for(running=2)
    connections += [(api, server.send(api.path, api.body("Hi", stream=True))) for api in APIS]
    for api, connection in connections:
        stream = events(connection.getresponse())
        first_events = [next(stream) for _ in range(3)]
        assert api.is_heartbeat(first_events[-1])
    server.wait_for(running=2, waiting=3)
    for _, connection in connections:
        connection.close()


@pytest.mark.parametrize("reset", [False, True], ids=["closed", "reset"])
def test_leaving_cancels_in_the_queue_and_in_decode(server, puppet, reset):
    for count, stream in enumerate([False, True], 1):
        running = occupy(server, puppet, stream=stream)
        waiting = server.send(CHAT.path, CHAT.body("Hi", stream=stream, **puppet.drones()))
        server.wait_for(running=1, waiting=1)
        hang_up(waiting, reset)
        server.wait_for(running=1)
        hang_up(running, reset)
        server.wait_for(running=0)
        assert server.metrics()[CANCELLED] == 2 * count


def test_leaving_cancels_in_prefill(server):
    connection = server.send(CHAT.path, CHAT.body(LONG_PROMPT))
    server.wait_for(running=1)
    connection.close()
    server.wait_for(running=0)
    counts = server.metrics()
    assert (counts[CANCELLED], counts["reply_tokens_total"]) == (1, 0)


def test_leaving_is_noticed_behind_a_pipelined_request(server, puppet):
    connection = occupy(server, puppet)
    connection.sock.sendall(b"GET /health HTTP/1.1\r\n\r\n")
    server.wait_for(running=1)
    hang_up(connection, reset=True)
    server.wait_for(running=0)
    assert server.metrics()[CANCELLED] == 1


def test_a_full_queue_gives_429_and_then_drains(server, puppet):
    running = occupy(server, puppet)
    body = CHAT.body("Hi", **puppet.says("</think>x<|user|>"))
    waiting = [server.send(CHAT.path, body) for _ in range(64)]
    server.wait_for(running=1, waiting=64)
    for api in APIS:
        status, payload = server.call(api.path, api.body("Hi", stream=True))
        assert (status, payload["error"]["type"]) == (429, "rate_limit_error")
    running.close()
    assert {CHAT.read(finish(connection)[1]).text for connection in waiting} == {"x"}


def test_a_client_that_does_not_read_holds_nobody_up(server, puppet):
    """Its reply is more than the sockets' buffers hold."""
    connection = server.connect()
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
    connection.sock.connect(("127.0.0.1", server.port))
    body = CHAT.body("Hi", (), "none", max_tokens=400, stream=True, logprobs=True, top_logprobs=20)
    connection.request("POST", CHAT.path, json.dumps(body | puppet.drones()))
    wait_until(lambda: server.metrics()["reply_tokens_total"] == 400)
    assert CHAT.ask(server, "Hi", **puppet.says("</think>x<|user|>")).text == "x"
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
    assert CHAT.read(finish(connection)[1]).text == "a" * 400


@pytest.mark.parametrize("stopper", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_every_request_with_an_error(server, puppet, stopper):
    whole = occupy(server, puppet)
    streams = [server.send(api.path, api.body("Hi", stream=True)) for api in APIS]
    idle = server.send("/health")
    server.wait_for(running=1, waiting=3)
    server.process.send_signal(stopper)
    status, payload = finish(whole)
    assert status == 503 and "shutting down" in CHAT.error_message(payload)
    for api, connection in zip(APIS, streams, strict=True):
        assert "shutting down" in api.stream_error(finish(connection)[1])
    assert server.process.wait(HANG_SECONDS) == 0
    idle.close()
