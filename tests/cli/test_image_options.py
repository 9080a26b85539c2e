"""Images on the command line, with a random model and tower."""

import json
import shutil

import pytest

SETTINGS = ["--device", "cpu", "-t", 1, "-c", 512, "--temp", 0, "-n", 8, "--think", "off"]


@pytest.fixture
def images(repo):
    """Each takes 20 tokens, and two around them."""
    return [repo / "tests/fixtures/images" / name for name in ("turned.jpg", "animated.gif")]


def prompt_tokens(done):
    return int(done.stderr.partition("prompt ")[2].split()[0])


def test_run_shows_each_image_and_chat_does_the_same(sluice, seeing_model, images, tmp_path):
    def run(*files):
        return sluice("run", "-m", seeing_model, *SETTINGS, "-p", "Look.", *(f"--image={f}" for f in files))

    plain, shown = run(), run(*images)
    assert prompt_tokens(shown) == prompt_tokens(plain) + 2 * 22 and shown.stdout != plain.stdout
    assert "mmproj" in shown.stderr and "mmproj" not in plain.stderr

    spaced = shutil.copy(images[0], tmp_path / "it's a photo.jpg")
    dropped = str(spaced).replace("'", r"\'").replace(" ", r"\ ")
    for typed in [spaced, f'"{spaced}"', dropped]:
        lines = f"/image {images[1]}\n/undo\n/image {typed}\n/image {images[1]}\nLook.\n"
        assert sluice("chat", "-m", seeing_model, *SETTINGS, input=lines).stdout == shown.stdout


def test_a_bad_image_is_named_before_the_model_loads(sluice, seeing_model, images, tmp_path):
    cut = tmp_path / "cut.jpg"
    cut.write_bytes(images[0].read_bytes()[:-40] + b"\xff\xd9")
    for options, words in [
        (["--image", cut], "cut.jpg: the JPEG file is damaged"),
        (["--image", tmp_path / "absent.png"], "cannot open"),
        (["--image", images[0], "--no-mmproj"], "no vision file"),
        (["--mmproj", tmp_path / "absent.gguf"], "absent.gguf"),
    ]:
        assert words in sluice("run", "-m", seeing_model, "-p", "Look.", *options, status=1).stderr
    for options in [["--raw", "--image", images[0]], ["--mmproj", cut, "--no-mmproj"]]:
        sluice("run", "-m", seeing_model, "-p", "Look.", *options, status=2)


def test_plan_and_info_show_the_tower(sluice, seeing_model):
    def report(command, *options):
        return json.loads(sluice(command, "-m", seeing_model, "--json", *options).stdout)

    assert report("info")["vision"]["max_image_tokens"] == 64 and "vision" not in report(
        "info", "--no-mmproj"
    )
    seeing, blind = (report("plan", "--unified", "8G", *options) for options in ([], ["--no-mmproj"]))
    assert seeing["device_bytes"]["vision"] + seeing["host_bytes"]["vision"] > 0
    assert seeing["total_bytes"] > blind["total_bytes"] and blind["host_bytes"]["vision"] == 0
    for command in ["plan", "info"]:
        assert "vision tower" in sluice(command, "-m", seeing_model).stdout
