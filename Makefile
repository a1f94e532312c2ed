# Every target does its own set-up. Pass options in ARGS: make bench ARGS="--dir /mnt/nvme"

export PYTHON ?= python3
# The C linters' verdicts change between releases. pyproject.toml pins the Python ones.
export LLVM_VERSION ?= 14
# Tests and benchmarks are about the defaults, whatever `tensorferry tune` has saved.
export TENSORFERRY_SETTINGS := none
export PATH := $(CURDIR)/.venv/bin:$(PATH)

VENV := .venv/bin

C_SUITES := plain asan tsan no-uring
options.plain :=
options.asan := -DFERRY_SANITIZE=address,undefined
options.tsan := -DFERRY_SANITIZE=thread
options.no-uring := -DFERRY_URING=OFF -DFERRY_ISAL=OFF
C_TESTS := $(C_SUITES:%=test-c-%)

# The quick tier of `make check`: a few seconds a file, and no network.
QUICK_TESTS := cli/test_{flags,settings,verify}.py \
	engine/test_{atomic_write,buffers,window,writer}.py \
	faults/test_{bad_input,power_cuts}.py \
	formats/test_{progress,safetensors,safetensors_{damage,models,slices},stored_files,zip_damage}.py \
	frameworks/test_lightning.py \
	models/test_stream_modules.py \
	optim/test_{adamw,adamw_encodings,adamw_state,disk_saves,disk_tensor,offload,state_file}.py \
	project/test_{package,promises}.py

SHELL := bash
.SILENT:
.PHONY: help demo check check-c check-python test test-c $(C_TESTS) test-fuzz test-kernels test-example test-python \
	test-packages test-versions test-oldest test-newest test-aarch64 test-gpu soak dist \
	lint lint-c lint-python format bench clean toolchain package extras

help:
	echo "make demo     swap GPT-2's tensors to disk and back, and run it in a quarter of its size"
	echo "make check    the linters and the quick tests, for before a commit"
	echo "make test     test-c, test-fuzz, test-kernels, test-example and test-python"
	echo "  test-c        the C suite: $(C_TESTS)"
	echo "  test-fuzz     each parser, briefly; FUZZ='--seconds 600' for longer"
	echo "  test-kernels  the AVX-512 and NEON kernels, emulated"
	echo "  test-example  the C examples"
	echo "  test-python   pytest"
	echo "make soak     100,000 simulated runs, 1,000 SIGKILLs and ten minutes of mixed work"
	echo "make test-gpu       the GPU tests and benchmark, on a real GPU"
	echo "make test-packages  install each kind of package, and use it"
	echo "make test-versions  the wheel on torch 2.6 (test-oldest) and the newest Python (test-newest)"
	echo "make test-aarch64   the C suite, cross-built and emulated"
	echo "make dist     the sdist and the wheel"
	echo "make lint     lint-c and lint-python; make format fixes the layout"
	echo "make bench    every benchmark beside its peers, and the README's chart"
	echo "make clean    remove what was built, but keep .venv"

demo: package extras needs-demo
	$(VENV)/python -m examples.demo $(ARGS)
	$(VENV)/python -m examples.generate $(ARGS)

bench: package extras needs-bench
	scripts/system-packages fio bench
	$(VENV)/python -m benchmarks $(ARGS)

check:
	$(MAKE) --no-print-directory --jobs 2 --output-sync=target --keep-going \
		check-python check-c lint-python

check-c: toolchain
	scripts/system-packages lint c-test
	scripts/lint-c --changed
	FERRY_LEAVE_OUT='each_call|model|planted' scripts/c-tests plain

check-python: package needs-test
	$(VENV)/python -m pytest --quiet -m 'not slow' $(QUICK_TESTS:%=tests/python/%)

test: test-python test-c test-fuzz test-kernels test-example

test-c: $(C_TESTS)

$(C_TESTS): test-c-%: toolchain
	scripts/system-packages c-test
	scripts/c-tests $* $(options.$*)

test-fuzz: package
	scripts/system-packages fuzz
	scripts/fuzz $(FUZZ)

soak: package needs-test
	scripts/system-packages c-test
	FERRY_TARGET=simulator scripts/cmake-build plain -DFERRY_TESTS=ON -DFERRY_WERROR=ON
	cd build/plain && tests/simulator/simulator 100000
	$(VENV)/python -m pytest --capture=no tests/python/faults/soak.py $(ARGS)
	$(VENV)/python -m pytest tests/python/models/soak_finetune.py

test-kernels: toolchain
	scripts/system-packages emulation
	scripts/kernel-tests

test-aarch64: toolchain
	scripts/system-packages emulation
	scripts/test-aarch64

test-gpu:
	scripts/test-gpu $(ARGS)

dist: needs-packages
	scripts/build-packages

test-packages: dist needs-demo
	scripts/test-packages

test-versions: test-oldest test-newest

test-oldest test-newest: test-%: dist
	scripts/test-versions $* $(ARGS)

test-example: extras
	build/extras/examples/roundtrip build/extras/roundtrip.bin
	rm build/extras/roundtrip.bin
	build/extras/examples/load_model tests/python/data/version_1.safetensors

# The longest job. With its set-up as prerequisites, a parallel make would start it last.
test-python: toolchain
	scripts/python-packages test
	scripts/install-package
	scripts/cmake-build extras -DFERRY_EXTRAS=ON
	scripts/system-packages fio bench mounts clang
	$(VENV)/python -m pytest $(ARGS)

lint: lint-c lint-python

lint-c: toolchain
	scripts/system-packages lint
	scripts/lint-c

lint-python: needs-lint
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	PYTHONPATH=python $(VENV)/lint-imports --no-cache --no-logo
	$(VENV)/mypy

format: needs-lint
	scripts/system-packages lint
	git ls-files -co --exclude-standard '*.c' '*.h' | xargs clang-format-$(LLVM_VERSION) -i
	$(VENV)/ruff check --select I --fix
	$(VENV)/ruff format

clean:
	rm -rf build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find . -name .venv -prune -o -name __pycache__ -prune -exec rm -rf {} +

toolchain:
	scripts/system-packages build python
	scripts/python-packages build

# A dependency group of pyproject.toml.
needs-%: toolchain
	scripts/python-packages $*

package: toolchain
	scripts/install-package

extras: toolchain
	scripts/cmake-build extras -DFERRY_EXTRAS=ON
