"""Which nvcc and which GPU generations the build chooses, tried with scripts that pose as NVIDIA's tools."""

import json
import os
import re
import shutil
import subprocess

import pytest


class Machine:
    """A PATH with the given tools, and a build folder that lasts from one configure() to the next."""

    def __init__(self, folder, source):
        self.folder, self.source, self.build = folder, source, folder / "build"
        self.gpus()

    def script(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return path

    def nvcc(self, version, place="bin", real=None):
        rest = f'exec {real} "$@"' if real else r"printf 'compute_90\ncompute_130\n'"
        banner = f"echo 'Cuda compilation tools, release {version}, V{version}.1'"
        return self.script(f"{place}/nvcc", f'if [ "$1" = --version ]; then {banner}; else {rest}; fi')

    def gpus(self, *lines):
        self.script("bin/nvidia-smi", "\n".join(f"echo '{line}'" for line in lines))

    def configure(self, *flags, succeeds=True, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "CUDACXX"}
        environment |= {"PATH": f"{self.folder}/bin:{os.environ['PATH']}"} | variables
        command = [shutil.which("cmake"), "-S", self.source, "-B", self.build, "--log-level=NOTICE", *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert (done.returncode == 0) == succeeds, done.stderr
        return " ".join(done.stderr.split())


@pytest.fixture
def machine(repo, tmp_path):
    """Runs only the choice, which compiles nothing."""
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(choice NONE)\n"
        f"include({repo}/cmake/cuda_toolkit.cmake)\n"
    )
    return Machine(tmp_path, tmp_path)


def test_the_path_wins_over_the_usual_place_and_cudacxx_over_both(machine):
    on_path, named = machine.nvcc("12.4"), machine.nvcc("13.0", "other")
    assert f"with {on_path} (CUDA 12.4)" in machine.configure()
    assert f"with {named} (CUDA 13.0)" in machine.configure(CUDACXX=str(named))
    assert f"with {on_path} (CUDA 12.4)" in machine.configure()
    assert "/absent/nvcc, which is not a program" in machine.configure(succeeds=False, CUDACXX="/absent/nvcc")


def test_without_nvcc_it_builds_for_the_cpu_or_with_the_last_one(machine):
    hidden = ";".join(["/usr/local/cuda/bin", *os.environ["PATH"].split(":")])
    flags = f"-DCMAKE_IGNORE_PATH={hidden}", f"-DCMAKE_MAKE_PROGRAM={shutil.which('make')}"
    assert "CPU only" in machine.configure(*flags)
    assert "nvcc was not found" in machine.configure("-DCMAKE_CUDA_ARCHITECTURES=90", succeeds=False)
    assert "CPU only" in machine.configure()
    named = machine.nvcc("13.0", "other")
    machine.configure(CUDACXX=str(named))
    assert f"with {named}" in machine.configure()


@pytest.mark.parametrize(
    ("lines", "finding"),
    [
        ([], "No GPU is visible"),
        (["Failed to initialize NVML", "NVML library version: 580.9"], "No GPU is visible"),
        (["7.5"], "(sm_75) is older than sm_80"),
    ],
)
def test_no_usable_gpu_is_said_and_one_that_appears_is_noticed(machine, lines, finding):
    machine.nvcc("13.0")
    machine.gpus(*lines)
    said = machine.configure()
    assert finding in said
    assert "Building for sm_90 with" in said
    machine.gpus("8.9", "6.1", "12.0", "8.9")
    assert machine.configure().startswith("Building for sm_89, sm_120 with")


@pytest.mark.parametrize(
    ("gpu", "old", "needed"),
    [("8.6", "11.5", "12.0"), ("12.0", "12.4", "12.8"), ("12.1", "12.8", "12.9"), ("11.0", "12.9", "13.0")],
)
def test_a_toolkit_older_than_the_gpu_names_the_one_needed(machine, gpu, old, needed):
    machine.nvcc(old)
    machine.gpus(gpu)
    assert f"needs CUDA {needed} or later" in machine.configure(succeeds=False)
    said = machine.configure(CUDACXX=str(machine.nvcc(needed, "other")))
    assert f"Building for sm_{gpu.replace('.', '')} with" in said


@pytest.mark.parametrize(
    ("asked", "refusal"),
    [("90;121-real", "sm_121 needs CUDA 12.9"), ("140", "does not know sm_140"), ("75", "older than sm_80")],
)
def test_a_refused_target_is_forgotten_and_an_accepted_one_is_kept(machine, asked, refusal):
    machine.nvcc("12.4")
    machine.gpus("8.6")
    assert refusal in machine.configure(f"-DCMAKE_CUDA_ARCHITECTURES={asked}", succeeds=False)
    assert "Building for sm_86 with" in machine.configure()
    machine.configure("-DCMAKE_CUDA_ARCHITECTURES=130")
    assert "Building for sm_130 with" in machine.configure()
    assert "Building for sm_86 with" in machine.configure("-DCMAKE_CUDA_ARCHITECTURES=")


def test_packages_name_the_toolkit_that_all_their_generations_need(machine, repo):
    generations = re.search(r"^GENERATIONS \?= (.*)", (repo / "Makefile").read_text(), re.M)[1]
    machine.nvcc("12.4")
    assert "needs CUDA 13.0" in machine.configure(f"-DCMAKE_CUDA_ARCHITECTURES={generations}", succeeds=False)


def test_a_new_toolkit_takes_over_a_build_folder_and_only_12_8_gets_the_wgmma_kernel(repo, tmp_path):
    real = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc") or pytest.skip("needs nvcc")
    machine = Machine(tmp_path, repo)
    machine.gpus("9.0")
    for version, has_kernel in ("12.4", False), ("12.8", True):
        nvcc = machine.nvcc(version, version, real)
        said = machine.configure(CUDACXX=str(nvcc))
        commands = json.loads((machine.build / "compile_commands.json").read_text())
        kernels = [entry for entry in commands if entry["file"].endswith(".cu")]
        assert {entry["command"].split()[0] for entry in kernels} == {str(nvcc)}
        assert any("/hopper/" in entry["file"] for entry in kernels) == has_kernel
        assert ("goes without it" in said) != has_kernel
