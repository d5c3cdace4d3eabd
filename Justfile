# Run these as `./dev RECIPE`, which installs what they need first.

set shell := ["bash", "-euo", "pipefail", "-c"]
set positional-arguments

target := absolute_path(env("CARGO_TARGET_DIR", "target"))
root := if `id -u` == "0" { "env" } else { "sudo --preserve-env env PATH=" + quote(env("PATH")) }

# Property tests are seeded, so that a failure repeats.
export PROPTEST_RNG_SEED := env("PROPTEST_RNG_SEED", "1")

# Many tests spend their time waiting for a guest.
export RUST_TEST_THREADS := env("RUST_TEST_THREADS", "4")

[private]
default:
    @just --list --unsorted

# Create a sandbox, run a command in it, destroy it, and show the proof
demo: build
    @{{ root }} unshare --net scripts/demo "{{ target }}/release"

# Build the supervisor, the CLI and the guest into target/release
build:
    cargo build --locked --release --workspace
    scripts/guest "{{ target }}/release"

# Serve in the foreground; arguments go to `mayflyd serve`. Stopping destroys the sandboxes
up *arguments: build
    {{ root }} "{{ target }}/release/mayflyd" serve --on-stop destroy "$@"

# Run the linters, then the tests
test: lint check

# Run the tests whose names contain one of the arguments, or all
check *arguments: build-for-tests
    MAYFLY_TEST_PYTHON="$(scripts/python-tools)/python" \
      CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="{{ if root == "env" { "env" } else { "sudo --preserve-env" } }}" \
      cargo test --locked --workspace --no-fail-fast --tests -- "$@"

# Run rustfmt, clippy, shellcheck and ruff
lint:
    cargo fmt --all --check
    cargo clippy --locked --workspace --all-targets -- --deny warnings
    git ls-files -z | xargs -0 grep -lE '^(#!.*sh$|# shellcheck shell)' | xargs shellcheck --external-sources
    python="$(scripts/python-tools)/python"; "$python" -m ruff check . && "$python" -m ruff format --check .

# Time create, first result and destroy beside a bare QEMU restore
bench *arguments: build
    {{ root }} "{{ target }}/release/bench" "$@"

# Run mixed lifecycles (2,000 by default) while killing the supervisor and VMMs at random
soak *arguments: build
    {{ root }} "{{ target }}/release/soak" "$@"

# Kill the supervisor at every step of the operations that `test` leaves out
crash-tests: (check "--ignored" "crash::")

# A debug build has failpoints, which the tests need.
[private]
build-for-tests:
    cargo build --locked --workspace --bins --tests
    scripts/guest "{{ target }}/debug"
