"""What the server refuses, and how."""

import http.client
import json

import pytest
from wire import CHAT, MESSAGES, QUESTION, RESPONSES, WEATHER, environment, refusal, wait_until

KEY = "test-key"


@pytest.mark.parametrize(
    "path", ["/v1/models/", "//v1/models", "/v1//models//?x=/", "http://localhost/v1/models"]
)
def test_a_spare_slash_changes_no_route(demo, path):
    assert demo.call(path) == demo.call("/v1/models")
    posted = path.replace("models", "messages/count_tokens")
    assert demo.call(posted, MESSAGES.body(QUESTION)) == (200, {"input_tokens": 17})


def test_wrong_routes_and_methods(demo):
    status, payload = demo.call("/v1/embeddings", {})
    assert status == 404 and "/v1/embeddings" in CHAT.error_message(payload)
    _, payload = demo.call("/v1/files", headers={"anthropic-version": "2023-06-01"})
    assert payload["error"]["type"] == "not_found_error"
    assert "POST" in refusal(demo, CHAT, None, 405)
    connection = demo.connect()
    for method, body in ("HEAD", b""), ("GET", b'{"status":"ok"}'):
        connection.request(method, "/health")
        assert connection.getresponse().read() == body
    connection.close()


# ---- Who may ask. These names appear only in headers.


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "site.example", "Origin": "http://site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Host": "localhost.site.example"}, 403),
    ],
    ids=str,
)
def test_with_no_key_pages_from_elsewhere_are_refused(demo, headers, status):
    assert demo.call(CHAT.path, CHAT.body("Hi", max_tokens=1), headers)[0] == status
    for path in "/metrics", "/", "/page/main.js", "/page/status":
        assert demo.call(path, headers=headers)[0] == status
    connection = demo.send(CHAT.path, headers=headers, method="OPTIONS")
    assert connection.getresponse().getheader("Access-Control-Allow-Origin") is None
    connection.close()


@pytest.mark.parametrize("source", ["option", "environment"])
def test_a_key_guards_all_but_health_and_the_pages_files(serve, source):
    server = serve("--api-key", KEY) if source == "option" else serve(env={"SLUICE_API_KEY": KEY})
    for api in CHAT, RESPONSES, MESSAGES:
        body = api.body("Hi", max_tokens=1)
        for wrong in "", KEY[:-1], KEY + "x", KEY + KEY, KEY.upper():
            assert "API key" in refusal(server, api, body, 401, headers={"Authorization": f"Bearer {wrong}"})
        assert server.call(api.path, body, {"Authorization": f"Bearer {KEY}"})[0] == 200
        assert server.call(api.path, body, {"x-api-key": KEY, "Host": "box.example"})[0] == 200
    assert {server.call(path)[0] for path in ("/health", "/", "/page/main.js")} == {200}
    assert {server.call(path)[0] for path in ("/metrics", "/v1/models", "/page/status", "/x")} == {401}
    assert {server.call(path)[0] for path in ("/page/status/", "/page//status", "//metrics")} == {401}
    assert server.call("/page/%73tatus")[0] == 404
    assert KEY not in server.log

    asked = {"Origin": "https://site.example", "Access-Control-Request-Headers": "authorization"}
    connection = server.send(CHAT.path, headers=asked, method="OPTIONS")
    response = connection.getresponse()
    assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (
        http.client.NO_CONTENT,
        "*",
    )
    assert response.getheader("Access-Control-Allow-Headers") == "authorization"
    connection.close()


def test_an_empty_key_is_not_taken_for_no_key(sluice):
    assert "API key" in sluice("serve", "--port", 0, status=2, env=environment(SLUICE_API_KEY="")).stderr


def test_a_taken_port_is_named_before_loading(sluice, demo, demo_path):
    errors = sluice("serve", "-m", demo_path, "--port", demo.port, status=1).stderr
    assert f"port {demo.port}: Address already in use" in errors and "serving" not in errors


def test_logs_hold_nothing_that_was_sent_or_answered(demo, api):
    api.ask(demo, QUESTION, model="secret")
    demo.call(api.path, api.body("secret", choice="secret", tools=[WEATHER]))
    demo.call("/secret", json.dumps(QUESTION).encode())
    wait_until(lambda: "ended its turn" in demo.log and "404 for" in demo.log)
    assert not any(word in demo.log for word in ("secret", "France", "Paris"))


@pytest.mark.parametrize(
    ("path", "body", "headers", "line"),
    [
        ("/private", None, {}, "404 for an unknown path: there is no such route"),
        ("/page/private", None, {}, "404 for /page/*: the page has no such file"),
        ("/health", b"private", {}, "405 for /health: /health takes only GET"),
        ("/metrics", None, {"Host": "private"}, "403 for /metrics: with no --api-key, the Host"),
        ("/metrics", None, {"Origin": "private"}, "403 for /metrics: with no --api-key, pages"),
        (CHAT.path, b"private", {"Content-Encoding": "private"}, f"415 for {CHAT.path}: send the body"),
        (CHAT.path, b"0\r\n\r\n", {"Transfer-Encoding": "private"}, "400 for "),
        (CHAT.path, b"", {"Content-Length": 1 << 40}, f"413 for {CHAT.path}: the body has"),
        (MESSAGES.path, b'{"private":private}', {}, f"400 for {MESSAGES.path}: the body"),
        (CHAT.path, CHAT.body("private", top_p=2), {}, f"400 for {CHAT.path}: top_p"),
        (RESPONSES.path, RESPONSES.body("private" * 9999, stream=True), {}, f"400 for {RESPONSES.path}: "),
        ("/health", None, {"X-Long": "private" * 10000}, "431 for a request that is not valid HTTP"),
    ],
    ids=range(12),
)
def test_each_refusal_logs_its_cause_and_nothing_of_the_request(demo, path, body, headers, line):
    before = len(demo.log)
    demo.call(path, body, headers)
    wait_until(lambda: line in demo.log[before:])
    assert "private" not in demo.log


def test_what_is_left_out_is_logged_once(demo):
    for name in "first_unknown", "first_unknown", "second_unknown":
        CHAT.ask(demo, "Hi", max_tokens=1, **{name: 1})
    wait_until(lambda: "second_unknown" in demo.log)
    assert demo.log.count("first_unknown") == 1
