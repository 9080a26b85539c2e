"""What `make install` and `make uninstall` do."""

import re
import shlex
import subprocess

import pytest


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def test_the_program_finds_its_demo_model_even_through_a_link(prefix, tmp_path):
    (tmp_path / "sluice").symlink_to(prefix / "bin/sluice")
    command = [tmp_path / "sluice", "run", "--temp", "0", "-p", "What is the capital of France?"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.endswith("The capital of France is Paris.\n")
    assert str(prefix / "share/sluice/demo.gguf") in done.stderr


def test_uninstall_removes_what_install_added_and_nothing_else(make, prefix, tmp_path):
    others = {"usr/bin/other", "usr/share/sluice/mine.gguf"}
    root = tmp_path / "a root"
    for name in others:
        (root / name).parent.mkdir(parents=True)
        (root / name).touch()
    make("install", f"DESTDIR={root}", "PREFIX=/usr")
    assert files_under(root) == others | {f"usr/{name}" for name in files_under(prefix)}
    make("install", f"DESTDIR={tmp_path}/later")
    make("uninstall", f"DESTDIR={root}", "PREFIX=/usr")
    assert files_under(root) == others
    assert [path.name for path in root.rglob("*sluice*")] == ["sluice"]
    assert (tmp_path / "later/usr/local/bin/sluice").is_file()


@pytest.mark.parametrize("asked", [False, True])
def test_the_service_starts_the_server_and_stores_prompts_only_if_asked(prefix, tmp_path, asked):
    unit = (prefix / "lib/systemd/system/sluice.service").read_text()
    line = re.search(r"^ExecStart=(.*)", unit, re.M)[1]
    assert "--cache-dir" not in line
    line = line.replace("$SLUICE_OPTIONS", "--port 0" + f" --cache-dir {tmp_path}" * asked)
    environment = {"PATH": str(prefix / "bin"), "CACHE_DIRECTORY": str(tmp_path)}
    with subprocess.Popen(shlex.split(line), env=environment, stderr=subprocess.PIPE, text=True) as server:
        started = any(line.startswith("sluice: serving") for line in server.stderr)
        server.terminate()
        server.communicate()
    assert (started, server.returncode) == (True, 0)
    assert any(tmp_path.iterdir()) == asked


def test_systemd_accepts_the_service(prefix, tool, tmp_path):
    unit = (prefix / "lib/systemd/system/sluice.service").read_text()
    copy = tmp_path / "sluice.service"
    copy.write_text(unit.replace("ExecStart=", f"ExecStart={prefix}/bin/"))
    done = subprocess.run(
        [tool("systemd-analyze"), "verify", "--man=no", copy], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "sluice.service" not in done.stderr  # as it would be for a setting that is ignored
