"""Loading, queueing, leaving and stopping."""

import contextlib
import fcntl
import json
import re
import signal
import socket
import struct
import subprocess
from subprocess import PIPE

import pytest
from wire import APIS, CHAT, HANG_SECONDS, MESSAGES, QUESTION, Server, environment, events, finish, wait_until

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


# Holds the server between binding and loading, until its standard input closes. Long polls are cut short.
HOLD_LOADING = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>
static int listening;
int listen(int socket, int backlog) {
    listening = 1;
    return ((int (*)(int, int))dlsym(RTLD_NEXT, "listen"))(socket, backlog);
}
FILE *fopen(const char *path, const char *mode) {
    while (listening && read(0, &(char){0}, 1) != 0) continue;
    return ((FILE * (*)(const char *, const char *)) dlsym(RTLD_NEXT, "fopen"))(path, mode);
}
int poll(struct pollfd *fds, nfds_t count, int ms) {
    return ppoll(fds, count, ms < 0 ? NULL : &(struct timespec){0, (ms < 999 ? ms : 999) * 1000000}, NULL);
}
"""


class Piped(Server):
    """Its log is a pipe, which is read as far as the port."""

    def __init__(self, program, model):
        command = [program, "serve", "-m", model, "--device", "cpu", "-t", "1", "-c", "64", "--port", "0"]
        self.process = subprocess.Popen(command, stdin=PIPE, stderr=PIPE, text=True, env=environment())
        self.port = int(self.process.stderr.readline().rsplit(":")[-1])

    def await_ready(self):
        wait_until(lambda: self.call("/health") == (200, {"status": "ok"}))


@pytest.fixture
def piped(sluice_path, demo_path):
    with contextlib.ExitStack() as stack:

        def start():
            server = Piped(sluice_path, demo_path)
            stack.enter_context(server.process)
            stack.callback(server.process.kill)
            return server

        yield start


def test_the_port_answers_while_loading(piped, preload):
    preload(HOLD_LOADING)
    server = piped()
    assert server.call("/health") == (503, {"status": "loading"})
    status, payload = server.call(MESSAGES.path, MESSAGES.body(QUESTION))
    assert status == 503 and "loading" in MESSAGES.error_message(payload)
    assert server.call("/v1/messages/count_tokens", MESSAGES.body(QUESTION)) == (200, {"input_tokens": 17})
    assert (
        set(server.call("/page/status")[1]) == {"version", "started", "model"} and server.call("/")[0] == 200
    )
    server.process.stdin.close()
    server.await_ready()


@pytest.mark.parametrize("stuck", [False, True], ids=["loading", "stuck"])
def test_a_signal_ends_a_server_that_has_not_loaded(piped, preload, stuck):
    preload(HOLD_LOADING)
    process = piped().process
    process.terminate()
    if not stuck:
        process.stdin.close()
    assert process.wait(HANG_SECONDS) == 0
    assert not stuck or "has not stopped" in process.stderr.read()


@pytest.mark.parametrize("read_later", [False, True], ids=["never", "later"])
def test_a_log_that_is_not_read_holds_nothing_up(piped, read_later):
    server = piped()
    fcntl.fcntl(server.process.stderr, fcntl.F_SETPIPE_SZ, 4096)
    server.await_ready()
    for _ in range(3000):  # more than the pipe and the server's buffers hold
        assert server.call(CHAT.path, b"", {"Content-Length": 1 << 40})[0] == 413
    assert CHAT.ask(server, "Hi", max_tokens=1).reply_tokens == 1 and server.call("/health")[0] == 200
    if read_later:
        assert any(re.match(r"sluice: \d+ lines were dropped", line) for line in server.process.stderr)
    server.process.terminate()
    assert server.process.wait(HANG_SECONDS) == 0


def test_with_no_context_given_it_is_chosen_and_logged(serve, sluice, demo_path):
    server = serve()
    options = ["-m", demo_path, "--device", "cpu", "-t", 1, "--prefix-cache", "--json"]
    context = json.loads(sluice("plan", *options).stdout)["context"]
    assert server.call("/v1/models/any")[1]["max_model_len"] == context
    assert f"with {context} tokens of context (chosen to fit" in server.log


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
