# Run these as `./dev RECIPE`, which installs what they need first.

set shell := ["bash", "-euo", "pipefail", "-c"]
set positional-arguments

target := absolute_path(env("CARGO_TARGET_DIR", "target"))
root := if `id -u` == "0" { "env" } else { "sudo --preserve-env env PATH=" + quote(env("PATH")) }

last_release := "git rev-list --no-walk $(ls qemu-tests/released) | sed -n 1p"

# The root of `docker` is built only for the recipe that uses it.
tested_templates := "base containers code-interpreter postgresql"

# These use a host's own store, backup, pools or admin key, so they cannot go through a fleet's address.
tests_of_one_host := "state::tier state::lazy sandbox::pool a_zero_retention_run a_warm_template_has a_corrupt_chunk " + \
  "collections_beside_snapshots a_fork_of_a_hibernated_sandbox roles_expiry_and_revocation"

# Property tests are seeded, so that a failure repeats.
export PROPTEST_RNG_SEED := env("PROPTEST_RNG_SEED", "1")

# The tests make namespaces, so they run as root.
export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER := if root == "env" { "env" } else { "sudo --preserve-env" }

# Many tests spend their time waiting for a guest.
export RUST_TEST_THREADS := env("RUST_TEST_THREADS", "4")

[private]
default:
    @just --list --unsorted

# Create a sandbox, run a command in it, destroy it, and show the proof
demo:
    @scripts/demo

# Build the supervisor, the CLI and the guest into target/release
build:
    cargo build --locked --release --workspace
    scripts/guest "{{ target }}/release"

# Serve in the foreground; arguments go to `mayflyd serve`. Stopping destroys the sandboxes
up *arguments: build
    {{ root }} "{{ target }}/release/mayflyd" serve --on-stop destroy "$@"

# Build the .deb, and its templates' packages, into target/package
package *arguments: build
    packaging/build "{{ target }}/release" --out "{{ target }}/package" "$@"

# Generate docs/reference from the code
reference:
    MAYFLY_WRITE_REFERENCE=1 cargo test --locked --workspace --bins --tests -- the_reference_

# Build the appliance into target/image
image *arguments: build
    image/build "{{ target }}/release" --out "{{ target }}/image" "$@"

# Boot the appliance in QEMU, building it if there is none, and print its URL and key
rig *arguments:
    @[ -e "{{ target }}/image/SHA256SUMS" ] || just image >&2
    @MAYFLY_TOOLS="$(image/tools/build)" exec "{{ target }}/release/rig" --image "{{ target }}/image" "$@"

# Run a fleet of three hosts on this machine, and print its URL and key
fleet *arguments: build
    @weed="$(scripts/seaweedfs)"; postgres="$(scripts/postgres-programs)"; haproxy="$(scripts/haproxy)"; \
      MAYFLY_TEST_WEED="$weed" MAYFLY_TEST_POSTGRES_PROGRAMS="$postgres" MAYFLY_TEST_HAPROXY="$haproxy" \
      exec {{ root }} "{{ target }}/release/fleet" "$@"

# Run the linters, then the quick tests: the unit tests, real VMs in every area, and one boot of the appliance
test: restore-dependencies prepare build-for-tests save-dependencies check

# Run `test`, then every long recipe
test-all: test slow-tests crash-tests build-tests job-tests guest-tests postgres-tests fleet-tests package-tests debian-tests agent-tests model-test compat-tests appliance-tests soak

# Run the tests whose names contain one of the arguments, or all
check *arguments: build-for-tests
    cargo test --locked --workspace --no-fail-fast --lib --bins -- "$@"
    just vm-tests --test '*' -- "$@"

# Run rustfmt, clippy, shellcheck, ruff, mypy and tsc
lint: lint-sources lint-console

[private]
lint-sources:
    cargo fmt --all --check
    cargo clippy --locked --workspace --all-targets -- --deny warnings
    git ls-files -z | xargs -0 grep -lE '^(#!.*sh$|# shellcheck shell)' | xargs shellcheck --external-sources
    python="$(scripts/python-tools)/python"; "$python" -m ruff check . && "$python" -m ruff format --check . && "$python" -m mypy

[private]
lint-console: compile
    scripts/check-console "{{ target }}/debug/mayflyd"

# Time sandboxes beside a bare QEMU restore and podman, in a crowd, and after a long history
bench *arguments: build
    scripts/setup bench
    MAYFLY_TEST_WEED="$(scripts/seaweedfs)" MAYFLY_TEST_POSTGRES_PROGRAMS="$(scripts/postgres-programs)" \
      MAYFLY_TEST_HAPROXY="$(scripts/haproxy)" {{ root }} "{{ target }}/release/bench" "$@"

# Run mixed lifecycles (2,000 by default) while killing the supervisor and VMMs at random
soak *arguments: build
    {{ root }} "{{ target }}/release/soak" "$@"

# Run the VM tests that `test` leaves out and no other recipe has
slow-tests:
    just long-tests --skip crash --skip interpreter:: \
      --skip guest:: --skip package:: --skip build:: --skip examples:: --skip third_party:: --skip llama_cpp \
      --skip jobs:: --skip ci_systems:: --skip database --skip fleet::

# Kill the supervisor at every step of the operations that `test` leaves out
crash-tests: (long-tests "--skip" "fleet::" "crash")

# Run the tests of builds, environments and the interpreter that `test` leaves out
build-tests:
    MAYFLY_TEST_EDITOR_AND_FORGE="$(scripts/editor-and-forge)" \
      just long-tests --skip compose:: --skip comparison:: build:: interpreter::

# Run the GitHub Action under act, jobs in an image, and jobs through long outages
job-tests:
    MAYFLY_TEST_ACT="$(scripts/act)" just long-tests jobs:: ci_systems::

# Build each Dockerfile of qemu-tests/dockerfiles, and each edit of it, with Mayfly and with Docker in a guest
docker-comparison: build-for-tests
    scripts/guest "{{ target }}/debug"
    just vm-tests --test vm -- --ignored --nocapture comparison::

# Build each release from git, store one of everything with it, and open all of that with today's build
compat-tests: caches compile
    scripts/guest "{{ target }}/debug" {{ tested_templates }}
    for release in $(ls qemu-tests/released); do \
      programs="$(scripts/released "$release")"; \
      MAYFLY_TEST_RELEASED="$programs" MAYFLY_TEST_WEED="$(scripts/seaweedfs)" \
        cargo test --locked --workspace --test compat -- --include-ignored --skip record::; \
    done

# Record the interfaces and a ledger of a release in qemu-tests/released, to which later builds are then held
record-release commit: caches compile
    programs="$(scripts/released "$1")"; \
      MAYFLY_RECORD_RELEASE="$1" MAYFLY_TEST_RELEASED="$programs" MAYFLY_TEST_WEED="$(scripts/seaweedfs)" \
      cargo test --locked --workspace --test compat -- --ignored record::

# Install the .deb, and the last commit by `cargo install --git`, and use each with the checkout hidden
package-tests: build-for-tests
    templates/build docker
    rm -rf "{{ target }}/debug/package"
    deb="$(packaging/build "{{ target }}/debug" --out "{{ target }}/debug/package" --fast)"; \
      installed="$(scripts/test-install "{{ target }}/install")"; \
      MAYFLY_TEST_DEB="$deb" MAYFLY_TEST_INSTALL="$installed" just long-tests package::

# In a stock Debian under QEMU: the .deb from the last release to its purge, firewalld, and 1,000 scopes and slots
debian-tests *arguments: caches compile
    scripts/guest "{{ target }}/debug" {{ tested_templates }}
    host="$(scripts/debian-host)"; payload="$(scripts/debian-payload "{{ target }}/debug" "$({{ last_release }})")"; \
      MAYFLY_TEST_DEBIAN_HOST="$host" MAYFLY_TEST_DEBIAN_PAYLOAD="$payload" \
      just vm-tests --test debian -- --ignored "$@"

# Run the tests that need PostgreSQL: managed databases, their example, and Compose
postgres-tests:
    MAYFLY_TEST_POSTGRES="$(scripts/postgres-root)" just long-tests --skip crash --skip fleet:: database compose:: examples::

# Run the tests of a fleet, its fault test, and the tests of the front doors through a fleet's address
fleet-tests: build-for-tests
    just vm-tests --test vm -- --include-ignored fleet::
    MAYFLY_TEST_THROUGH_FLEET=1 just vm-tests --test vm -- front:: sandbox:: agent:: state:: databases:: build:: \
      {{ prepend("--skip ", tests_of_one_host) }}

# Run Docker Engine, systemd, Chromium and iptables in guests
guest-tests: build-for-tests
    scripts/guest "{{ target }}/debug"
    postgres="$(scripts/postgres-root)"; software="$(scripts/software-root)"; \
      MAYFLY_TEST_POSTGRES="$postgres" MAYFLY_TEST_SOFTWARE="$software" just vm-tests --test vm -- --ignored guest::

# Run Codex in a sandbox under a budget, and smolagents and the OpenAI Agents SDK on the E2B API
agent-tests:
    MAYFLY_TEST_AGENTS="$(scripts/agent-tools)" just long-tests third_party::

# Complete an agent run against llama.cpp's server, with a small real model
model-test:
    MAYFLY_TEST_MODEL="$(scripts/local-model)" just long-tests llama_cpp

# Netboot, install, update and damage the appliance: the tests whose names contain one of the arguments, or all
appliance-tests *arguments: build-for-tests
    scripts/test-images "{{ target }}/debug" 2 3
    scripts/released-image "{{ target }}/debug" "$({{ last_release }})"
    MAYFLY_EXPECTED_SKIPS="${MAYFLY_EXPECTED_SKIPS:-} firecracker" RUST_TEST_THREADS="$(nproc)" \
      just vm-tests --test appliance -- --include-ignored "$@"

# The VM tests that `test` leaves out. Those of the appliance and of Debian have like names, but need other images.
[private]
long-tests *arguments: build-for-tests
    just vm-tests --test vm -- --ignored "$@"

# `cargo test`, with the programs that the tests start.
[private]
vm-tests *arguments:
    MAYFLY_TEST_PYTHON="$(scripts/python-tools)/python" MAYFLY_TOOLS="$(image/tools/build)" \
      MAYFLY_TEST_NODE="$(scripts/node-tools)" MAYFLY_TEST_DEBIAN="$(scripts/debian-tools)" \
      MAYFLY_TEST_WEED="$(scripts/seaweedfs)" MAYFLY_TEST_POSTGRES_PROGRAMS="$(scripts/postgres-programs)" \
      MAYFLY_TEST_HAPROXY="$(scripts/haproxy)" cargo test --locked --workspace --no-fail-fast "$@"

[private]
restore-dependencies:
    scripts/dependencies restore

[private]
save-dependencies:
    scripts/dependencies save

# The caches spend much of their time waiting for the network, so the compiler works meanwhile.
[parallel]
[private]
prepare: caches lint compile

[private]
caches:
    scripts/caches

# A debug build has failpoints, which the tests need.
[private]
compile:
    cargo build --locked --workspace --bins --tests

[private]
build-for-tests: caches compile
    scripts/guest "{{ target }}/debug" {{ tested_templates }}
    scripts/test-images "{{ target }}/debug" 1
