"""Drafts and several users through the server, on the demo model, whose MTP head is trained."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from wire import CHAT, case_body, check_case


def ask(server, case):
    status, payload = server.call(CHAT.path, case_body(CHAT, case))
    assert status == 200, payload
    check_case(CHAT.read(payload), case)


def drafts_of(server):
    counts = server.metrics()
    return counts["accepted_tokens_total"], counts["drafted_tokens_total"]


def first_drafts_in_transformers(case):
    """Accepted and checked, with one draft a step."""
    accepted = checked = at = 0
    while at < len(case["draft_ids"]):
        held = case["draft_ids"][at] == case["reply_ids"][at + 1]
        accepted, checked, at = accepted + held, checked + 1, at + 1 + held
    return accepted, checked


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_acceptance_is_counted(serve, cases, depth):
    """With -s, this prints the figures in docs/speculation.md."""
    server = serve("-c", 2048, "--draft", depth)
    for case in cases:
        ask(server, case)
    accepted, checked = drafts_of(server)
    tokens = server.metrics()["reply_tokens_total"] - len(cases)
    print(f"\n{depth}: {accepted:.0f} of {checked:.0f}; {tokens / (tokens - accepted):.2f} tokens a step")
    assert checked / 2 < accepted <= checked
    assert server.log.count(" accepted; ") == len(cases)
    if depth == 1:
        held, drafted = map(sum, zip(*map(first_drafts_in_transformers, cases), strict=True))
        assert accepted / checked == pytest.approx(held / drafted, abs=0.02)


@pytest.mark.parametrize("memory", [[], ["--expert-cache", "256K"]], ids=["resident", "streamed"])
@pytest.mark.parametrize("parallel", [3, 16])
def test_users_at_once_get_the_reference_replies(serve, cases, parallel, memory):
    server = serve("-c", 1024, "--parallel", parallel, "--draft", 3, *memory)
    with ThreadPoolExecutor(2 * len(cases)) as clients:
        list(clients.map(lambda case: ask(server, case), 2 * cases))
    assert drafts_of(server)[0] > 0


def test_with_drafts_off_none_are_counted(serve, cases):
    server = serve("-c", 512, "--draft", 0)
    ask(server, cases[0])
    assert drafts_of(server) == (0, 0) and "drafts" not in server.log
