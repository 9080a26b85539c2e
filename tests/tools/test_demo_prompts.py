"""The demo model's prompts, and so the dialogues that it learnt from, are in GLM-5.3-Flash's chat format."""

import json

import jinja2


def test_prompts_equal_the_vendors_template(repo, shared):
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = json.dumps
    template = environment.from_string((shared / "formats/chat/GLM-5.3-Flash.jinja").read_text("utf-8"))
    cases = json.loads((repo / "tests/fixtures/demo/expected.json").read_text("utf-8"))
    assert cases
    for case in cases:
        text = template.render(case, add_generation_prompt=True) + ("" if case["thinking"] else "</think>")
        assert text == case["prompt_text"], case["name"]
