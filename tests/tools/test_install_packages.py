"""tools/install-packages.sh, run with a PATH that holds only stand-ins for the system's commands."""

import shutil
import subprocess

import pytest

DEBIAN = {
    "dpkg-query": "case $3 in here) echo installed;; removed) echo not-installed;; *) exit 1;; esac",
    "apt-get": 'echo apt-get "$@"',
    "id": "echo 0",
}


@pytest.fixture
def install(repo, tmp_path):
    def run(commands, *packages):
        (tmp_path / "env").symlink_to(shutil.which("env"))
        for name, script in commands.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        command = [repo / "tools/install-packages.sh", *packages]
        return subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)

    return run


def test_does_nothing_when_all_are_there(install):
    done = install(DEBIAN, "here")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_installs_only_what_is_missing_and_says_so(install):
    done = install(DEBIAN, "removed", "here", "unknown")
    assert done.returncode == 0
    assert done.stdout.endswith("--no-install-recommends removed unknown\n")
    assert done.stderr == "Installing missing packages: removed unknown\n"


def test_a_user_goes_through_sudo(install):
    done = install(DEBIAN | {"id": "echo 1000", "sudo": 'printf "sudo "; exec "$@"'}, "unknown")
    assert [line.split()[:2] for line in done.stdout.splitlines()] == [["sudo", "apt-get"]] * 2


def test_a_user_without_sudo_is_given_the_command(install):
    done = install(DEBIAN | {"id": "echo 1000"}, "unknown")
    assert (done.returncode, done.stdout) == (1, "")
    assert "apt-get install unknown" in done.stderr


def test_a_failed_install_is_a_failure(install):
    assert install(DEBIAN | {"apt-get": "exit 100"}, "unknown").returncode == 100


def test_other_systems_are_told_what_is_needed(install):
    done = install({}, "cmake")
    assert done.returncode == 0
    assert "not Debian or Ubuntu" in done.stderr
    assert "cmake" in done.stderr
