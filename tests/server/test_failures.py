"""An engine that fails for good takes the server with it, so that a supervisor starts another."""

import contextlib
import shutil

import pytest
from wire import APIS, CHAT, HANG_SECONDS, QUESTION, Server, finish


@pytest.fixture
def start(tmp_path):
    """start(program, *options) is for a server that may end by itself."""
    with contextlib.ExitStack() as stack:

        def start_server(program, *options, env=None):
            server = Server(program, tmp_path / "log", *options, env=env)
            stack.enter_context(server.process)
            stack.callback(server.process.kill)
            return server

        yield start_server


def check_the_end(server, cause):
    """The port stays open for only a second, which a loaded machine can miss."""
    with contextlib.suppress(ConnectionError):
        assert server.call("/health") == (503, {"status": "failed"})
        status, payload = server.call(CHAT.path, CHAT.body(QUESTION, stream=True))
        assert status == 503 and cause in CHAT.error_message(payload)
    assert server.process.wait(HANG_SECONDS) == 1
    assert any(
        cause in line and "prompt" not in line and "503" not in line for line in server.log.splitlines()
    )


def test_a_model_file_that_is_overwritten_ends_every_request(start, sluice_path, puppet, tmp_path):
    model = shutil.copy(puppet.path, tmp_path / "streamed.gguf")
    server = start(sluice_path, "-m", model, "-c", 30000, "--ssd-streaming", "--expert-cache", "150K")
    running = server.send(CHAT.path, CHAT.body("Hi", **puppet.drones()))
    server.wait_for(running=1)
    waiting = [server.send(api.path, api.body("Hi", stream=True)) for api in APIS]
    server.wait_for(running=1, waiting=3)
    shutil.copyfile(puppet.path, model)

    status, payload = finish(running)
    assert status == 503 and "streamed.gguf" in CHAT.error_message(payload)
    for api, connection in zip(APIS, waiting, strict=True):
        assert "streamed.gguf" in api.stream_error(finish(connection)[1])
    check_the_end(server, "streamed.gguf")


def test_a_gpu_fault_costs_one_request_and_a_lost_gpu_the_server(start, build_dir, demo_path, tmp_path):
    program, fault = build_dir / "tests" / "sluice-emulated", tmp_path / "fault"
    if not program.is_file():
        pytest.skip("needs the emulated GPU, which make test builds")
    options = ["-m", demo_path, "-c", 64, "--device", "cuda", "--no-cache", "--draft", 0]
    server = start(program, *options, env={"SLUICE_TEST_GPU_FAULT": str(fault)})

    def ask():
        return server.call("/v1/completions", {"prompt": [5], "max_tokens": 1})

    fault.write_text("once")
    assert ask()[0] == 500
    assert ask()[0] == server.call("/health")[0] == 200
    fault.write_text("lost")
    status, payload = ask()
    assert status == 503
    check_the_end(server, CHAT.error_message(payload).removeprefix("the server has failed: "))
