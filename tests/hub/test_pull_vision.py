"""The vision file that is published beside a model."""

import json

import pytest

NAME = "acme/Seeing-GGUF:Q4_0"


@pytest.fixture
def files(seeing_model):
    tower = seeing_model.with_name("mmproj-F16.gguf").read_bytes()
    others = ["mmproj-BF16.gguf", "mmproj-F32.gguf", "mmproj-Q8_0.gguf", "old/mmproj-F16.gguf"]
    return {"Seeing-Q4_0.gguf": seeing_model.read_bytes(), "mmproj-F16.gguf": tower} | dict.fromkeys(
        others, b"no"
    )


def downloaded(cache):
    return {path.name for path in cache.glob("*/snapshots/**/*.gguf")}


def tower_of(sluice, *options):
    return json.loads(sluice("info", "-m", NAME, "--json", *options).stdout).get("vision")


def test_pull_fetches_the_best_one_unless_told_not_to(sluice, hub, cache, files):
    hub.publish("acme/Seeing-GGUF", files)
    sluice("pull", NAME, "--no-mmproj")
    assert downloaded(cache) == {"Seeing-Q4_0.gguf"} and not tower_of(sluice)
    assert "mmproj-F16.gguf" in sluice("pull", NAME).stderr
    assert downloaded(cache) == {"Seeing-Q4_0.gguf", "mmproj-F16.gguf"}
    assert hub.bytes_sent == len(files["Seeing-Q4_0.gguf"]) + len(files["mmproj-F16.gguf"])
    assert tower_of(sluice)["path"].endswith("/mmproj-F16.gguf")


def test_it_may_lie_above_a_folder_of_shards(sluice, model, cache):
    model.others["GLM-Vision-Encoder.gguf"] = b"sight"
    model.publish()
    sluice("pull", model.name)
    assert model.is_whole() and "GLM-Vision-Encoder.gguf" in downloaded(cache)


def test_its_header_is_read_before_any_download(sluice, hub, cache, files, tmp_path):
    hub.publish("acme/Seeing-GGUF", files)
    assert tower_of(sluice)["file_bytes"] == len(files["mmproj-F16.gguf"])
    assert not tower_of(sluice, "--no-mmproj") and not cache.exists()
    (tmp_path / "home" / "mine.gguf").write_bytes(files["mmproj-F16.gguf"])
    assert tower_of(sluice, "--mmproj", "mine.gguf")["path"].endswith("/mine.gguf")

    hub.publish("acme/Seeing-GGUF", files | {"mmproj-F16.gguf": b"not a GGUF file at all"})
    assert "so it is left out" in sluice("info", "-m", NAME).stderr
