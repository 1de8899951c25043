# `make check` needs no root. The other targets install what they lack. docs/testing.md says more.

PREFIX ?= /usr/local
QUICK_SUITES := $(sort $(wildcard tests/suites/quick/*))
FULL_SUITES := $(sort $(wildcard tests/suites/full/*))
SOAK_SUITES := $(sort $(wildcard tests/suites/soak/*))

.PHONY: build build-arm64 check demo install deb dist lint test test-all conformance soak bench fuzz test-tools
.NOTPARALLEL:

build:
	@scripts/install-prerequisites build
	cargo build --release --locked --package agentvm

# On an x86-64 machine, into target/cross.
build-arm64:
	@scripts/install-prerequisites build
	scripts/cross cargo build --release --locked --package agentvm

check:
	@scripts/require-check-tools
	@tests/suites/quick/10-lint
	@tests/suites/quick/15-run-suites
	cargo test --locked

test-tools:
	@scripts/install-prerequisites

demo: test-tools build
	@scripts/demo

install: build
	packaging/install target/release/agentvm "$(DESTDIR)" "$(PREFIX)"

deb: build
	packaging/pack target/release/agentvm target deb

# What a release publishes, in target/dist. It has a build of its own, which names no path of this machine.
dist:
	@scripts/install-prerequisites dist
	@packaging/dist

lint: test-tools
	@scripts/install-prerequisites build
	@tests/suites/quick/10-lint

test: test-tools build
	@scripts/run-suites --jobs 2 $(QUICK_SUITES)

# The suite `reproducible` builds four kernels, which takes over two hours on two cores beside another suite.
test-all test-reproducible: export SUITE_LIMIT ?= 4h

# Goes on from where the last run for the same tree stopped. To start again: rm -r target/passed-suites
test-all: test-tools build
	@scripts/run-suites --jobs 2 --resume $(QUICK_SUITES) $(FULL_SUITES)

# One suite by its name: make test-docker
test-%: test-tools build
	@scripts/run-suites $(or $(wildcard tests/suites/*/??-$*),$(error tests/suites has no suite named $*))

conformance: test-oci

# One part only: make test-soak-floods
soak: test-tools build
	@SUITE_LIMIT=$${SUITE_LIMIT:-6h} scripts/run-suites $(SOAK_SUITES)

# Some rows only: make bench ROWS="start exec"
bench: test-tools build
	@tests/files/prepare packages >/dev/null
	@benches/run $(ROWS)

# Some targets only, and for longer: make fuzz TARGETS="dns http" SECONDS=3600
fuzz: test-tools
	@scripts/install-prerequisites build
	@fuzz/run $(or $(SECONDS),600) $(or $(JOBS),$$(nproc)) $(TARGETS)
