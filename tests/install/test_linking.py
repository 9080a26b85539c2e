"""The installed library, linked in each way that the manual gives."""

import os
import re
import subprocess

import pytest


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def defined_names(*arguments):
    lines = output("nm", "--defined-only", "--portability", *arguments).splitlines()
    return {line.split()[0] for line in lines if line and not line.endswith(":")}


def assert_replies(program, prefix, *, shared):
    needed = re.findall(r"\[(libsluice.*)\]", output("readelf", "--dynamic", program))
    assert needed == (["libsluice.so.0"] if shared else [])
    environment = {"LD_LIBRARY_PATH": str(prefix / "lib")} if shared else {}
    reply = output(
        program, prefix / "share/sluice/demo.gguf", "What is the capital of France?", env=environment
    )
    assert reply.strip() == "The capital of France is Paris."


@pytest.fixture
def link(repo, prefix, tool, tmp_path):
    """link(source, shared=...) builds a program with the manual's command."""
    tool("pkg-config")
    commands = re.findall(r"^    (cc reply\.c .*)", (repo / "docs/install.md").read_text(), re.M)

    def build(source, *, shared):
        (command,) = (c for c in commands if ("--static" not in c) == shared)
        (tmp_path / "reply.c").write_text(source)
        environment = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
        subprocess.run(command, shell=True, cwd=tmp_path, env=environment, check=True)
        return tmp_path / "a.out"

    return build


@pytest.fixture
def examples(prefix):
    return prefix / "share/doc/sluice/examples"


@pytest.mark.parametrize(
    ("option", "library"), [("--dynamic", "libsluice.so"), ("--extern-only", "libsluice.a")]
)
def test_exports_are_exactly_the_headers_functions(prefix, option, library):
    header = output("cc", "-E", "-P", prefix / "include/sluice.h")
    declared = set(re.findall(r"^(?!typedef)\w[^(;\n]*\b(sluice_\w+)\(", header, re.M))
    assert "sluice_generate" in declared
    assert defined_names(option, prefix / "lib" / library) == declared


@pytest.mark.parametrize("shared", [True, False])
def test_a_program_may_use_every_name_that_the_library_does(link, examples, prefix, build_dir, shared):
    internal = defined_names("--extern-only", build_dir / "libsluice_core.a") | {
        "backend_open_cuda",
        "cudaMalloc",
    }
    assert "gguf_open" in internal
    rivals = "".join(f"int {name} = 1;\n" for name in internal if not name.startswith("sluice_"))
    assert_replies(link((examples / "reply.c").read_text() + rivals, shared=shared), prefix, shared=shared)


def test_cmake_finds_both_libraries(examples, prefix, tmp_path):
    output("cmake", "-S", examples, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path)
    assert_replies(tmp_path / "reply", prefix, shared=True)
    assert_replies(tmp_path / "reply_static", prefix, shared=False)


def test_the_header_is_valid_cxx(prefix):
    output("c++", "-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-Werror", prefix / "include/sluice.h")
