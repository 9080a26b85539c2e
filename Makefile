# A thin front for CMake. Pass it options with CMAKE_FLAGS, such as
#   make CMAKE_FLAGS="-DSLUICE_CUDA=OFF"  or  make CMAKE_FLAGS="-DCMAKE_CUDA_ARCHITECTURES=121"
BUILD       ?= build
JOBS        ?= $(shell nproc)
CMAKE_FLAGS ?=
PREFIX      ?= /usr/local
DESTDIR     ?=
# The system's interpreter is the one that sees the python3-* packages below.
PYTHON      ?= /usr/bin/python3

BUILD_PACKAGES := build-essential cmake libpcre2-dev libjson-c-dev liburing-dev libmicrohttpd-dev libedit-dev \
                  libxxhash-dev libpng-dev libjpeg-dev libwebp-dev libgif-dev libcurl4-openssl-dev libssl-dev \
                  libjs-marked libjs-highlight.js libjs-katex
# Ubuntu's Chromium is a snap, which we leave to the user. Without a browser, the page's test skips.
BROWSER_PACKAGES := $(if $(shell grep -sx ID=debian /etc/os-release),chromium chromium-driver python3-selenium)
TEST_PACKAGES  := $(BUILD_PACKAGES) $(BROWSER_PACKAGES) check libboost-context-dev libsimde-dev python3-pytest \
                  python3-pytest-xdist python3-numpy python3-jinja2 python3-venv pkgconf groff-base
FUZZ_PACKAGES  := $(TEST_PACKAGES) clang libclang-rt-dev
LINT_PACKAGES  := $(TEST_PACKAGES) clang-format clang-tidy
PACKAGING_PACKAGES := $(BUILD_PACKAGES) dpkg-dev file
CROSS_PACKAGES := make cmake gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user $(filter libjs-%,$(BUILD_PACKAGES))
ARM64_PACKAGES := libc6-dev $(filter lib%-dev,$(BUILD_PACKAGES)) check

# What packages are built for. The last also leaves PTX, which the driver compiles for later generations.
# These need CUDA 13; with an older toolkit, name fewer.
GENERATIONS ?= 80-real;86-real;89-real;90-real;100-real;110-real;120-real;121

LINTERS   := .venv/lint/bin
TESTERS   := .venv/test/bin
sources    = $(sort $(shell find $(wildcard $(1)) -type f -regextype posix-extended -regex '.*\.($(2))'))
CODE_DIRS := include src tests bench tools examples
configure  = cmake -S . -B $(BUILD) --log-level=NOTICE $(1) $(CMAKE_FLAGS)
compile    = cmake --build $(BUILD) --parallel $(JOBS)
c_tests    = ctest --test-dir $(BUILD) --label-exclude gpu --parallel $(JOBS) --output-on-failure --no-tests=error
# By file, since a file's tests share their servers. Each worker runs models, so there are at most four.
python_jobs = --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile

MAKEFLAGS += --no-print-directory
.PHONY: all demo install uninstall package test test-gpu test-arm64 test-install soak fuzz lint format clean

all:
	$(call configure,-DSLUICE_TESTS=OFF)
	$(compile)

demo:
	@tools/install-packages.sh $(BUILD_PACKAGES)
	@$(MAKE) all
	$(BUILD)/sluice run -m models/demo.gguf -p "What is the capital of France?"

# This does not configure again, which under sudo would leave files of root's in the build folder.
prepare_install = $(if $(if $(wildcard $(BUILD)/cmake_install.cmake),$(CMAKE_FLAGS),new),$(call configure,) &&) \
                  $(compile) --target installed_files

install:
	$(prepare_install)
	DESTDIR="$(DESTDIR)" packaging/install.sh $(BUILD) "$(PREFIX)"

uninstall:
	$(prepare_install)
	DESTDIR="$(DESTDIR)" packaging/install.sh --remove $(BUILD) "$(PREFIX)"

package:
	@tools/install-packages.sh $(PACKAGING_PACKAGES)
	$(MAKE) all BUILD=$(BUILD)-package CMAKE_FLAGS="'-DCMAKE_CUDA_ARCHITECTURES=$(GENERATIONS)' $(CMAKE_FLAGS)"
	packaging/make-packages.sh $(BUILD)-package $(BUILD)-package/dist

test: $(TESTERS)/installed
	@tools/install-packages.sh $(TEST_PACKAGES)
	$(call configure,-DSLUICE_TESTS=ON)
	$(compile)
	$(c_tests)
	SLUICE_BUILD_DIR=$(abspath $(BUILD)) $(TESTERS)/python -m pytest -m "not gpu" $(python_jobs)

$(TESTERS)/installed: tools/requirements-test.txt
	@tools/install-packages.sh python3-venv
	@echo "Installing the official openai and anthropic clients from PyPI into $(dir $(TESTERS)), to test the server"
	$(PYTHON) -m venv --clear --system-site-packages $(dir $(TESTERS))
	$(TESTERS)/pip install --quiet --requirement $<
	@touch $@

# Mixed requests to a server built with each sanitizer in turn. A finding fails the test.
# The CPU's arithmetic runs on one thread there, and watching it for races would make this take hours.
SANITIZERS    ?= address,undefined thread
SOAK_REQUESTS ?= 2000
soak:
	@tools/install-packages.sh $(TEST_PACKAGES)
	set -e; for sanitizer in $(SANITIZERS); do \
	    folder=$(abspath $(BUILD))-$${sanitizer%%,*}; \
	    $(MAKE) all BUILD=$$folder CMAKE_FLAGS="$(CMAKE_FLAGS) -DSLUICE_CUDA=OFF \
	        -DSLUICE_ARITHMETIC_FLAGS=-fno-sanitize=thread \
	        -DCMAKE_C_FLAGS='-g -fsanitize=$$sanitizer -fno-sanitize-recover=all'"; \
	    SLUICE_BUILD_DIR=$$folder SLUICE_SOAK_REQUESTS=$(SOAK_REQUESTS) \
	        $(PYTHON) -m pytest tests/server/test_soak.py; \
	done

# For each target. With "ci", a short run from fixed seeds.
FUZZ_SECONDS ?= 600
fuzz:
	@tools/install-packages.sh $(FUZZ_PACKAGES)
	tests/fuzz/run.sh $(FUZZ_SECONDS)

test-gpu:
	@tools/install-packages.sh $(TEST_PACKAGES)
	$(call configure,-DSLUICE_TESTS=ON)
	$(compile) --target all gpu_tests
	PYTHON=$(PYTHON) tests/gpu/run.sh $(BUILD)

# The C tests and the demo, cross-compiled, with the 64 KiB pages that an arm64 kernel may have.
# Arithmetic is some thirty times slower under qemu, so the longest tests run only with ARM64_SKIP=none.
ARM64_SKIP ?= engine_prefix_cache|engine_prefix_disk|engine_prefix_folder|engine_drafts|cli_check_replies
test-arm64: override BUILD := $(abspath $(BUILD))-arm64
test-arm64: export QEMU_PAGESIZE := 65536
test-arm64:
	@tools/install-packages.sh $(CROSS_PACKAGES)
	@tools/unpack-arm64.sh $(BUILD)/root $(ARM64_PACKAGES)
	$(call configure,--toolchain cmake/arm64.cmake -DCMAKE_SYSROOT=$(BUILD)/root -DSLUICE_TESTS=ON)
	$(compile)
	@echo "SKIPPED under qemu: $(ARM64_SKIP)"
	$(c_tests) --exclude-regex '$(ARM64_SKIP)'

# The README's first steps and the packages, each in a new minimal root of Debian 12 and 13. It needs root, and is slow.
test-install: package
	@tools/install-packages.sh debootstrap git curl
	tools/try-in-minimal-root.sh $(BUILD)-package/dist

# In a file that is compiled for several programs, the checks of va_list may take any call for va_end() (LLVM's
# bug 41311). So they see only the files that use one.
TIDY_EACH = xargs -n 1 -P $(JOBS) clang-tidy -p $(BUILD) --quiet --extra-arg=-fno-caret-diagnostics

lint: $(LINTERS)/installed
	@tools/install-packages.sh $(LINT_PACKAGES)
	$(call configure,-DSLUICE_TESTS=ON)
	@echo clang-format; clang-format --dry-run --Werror $(call sources,$(CODE_DIRS),c|h|cu|cuh|cpp)
	$(LINTERS)/ruff check .
	$(LINTERS)/ruff format --check .
	@echo mypy; echo $(call sources,tools bench examples,py) | xargs -r $(LINTERS)/mypy --strict
	@echo clang-tidy; grep -l va_list $(call sources,$(CODE_DIRS),c) | $(TIDY_EACH)
	@grep -L va_list $(call sources,$(CODE_DIRS),c) | $(TIDY_EACH) --checks='-clang-analyzer-valist.*'

format: $(LINTERS)/installed
	@tools/install-packages.sh clang-format
	@echo clang-format; clang-format -i $(call sources,$(CODE_DIRS),c|h|cu|cuh|cpp)
	$(LINTERS)/ruff check --select I --fix .
	$(LINTERS)/ruff format .

$(LINTERS)/installed: tools/requirements-lint.txt
	@tools/install-packages.sh python3-venv
	$(PYTHON) -m venv --clear $(dir $(LINTERS))
	$(LINTERS)/pip install --quiet --requirement $<
	@touch $@

clean:
	rm -rf $(BUILD) $(addprefix $(BUILD)-,package cpu arm64 fuzz address thread)
