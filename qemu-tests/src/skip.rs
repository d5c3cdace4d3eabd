//! Tests that cannot run here. Each says so, and in CI it fails unless that was expected.

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;

/// Parts of the names of the tests that CI may skip, separated by spaces.
const EXPECTED_SKIPS: &str = "MAYFLY_EXPECTED_SKIPS";

/// A path that `./dev` passes in a variable, or `None` after saying that the test is skipped.
pub fn given(variable: &str) -> Option<PathBuf> {
    match env::var_os(variable) {
        Some(path) => Some(path.into()),
        None => skip(&format!("{variable} is not set; run it through ./dev")),
    }
}

/// Says that the calling test cannot run, and gives `None` for it to return.
pub fn skip<T>(why: &str) -> Option<T> {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or_default();
    let is_ci = env::var_os("CI").is_some_and(|value| !value.is_empty());
    let expected = env::var(EXPECTED_SKIPS).unwrap_or_default();
    assert!(!is_ci || is_listed(test, &expected), "CI may not skip {test} unless {EXPECTED_SKIPS} names it: {why}");

    // Unlike `eprintln!`, this gets past the capture of a passing test's output.
    let notice = format!("SKIPPED {test}: {why}\n");
    io::stderr().write_all(notice.as_bytes()).unwrap();
    None
}

fn is_listed(test: &str, list: &str) -> bool {
    list.split_whitespace().any(|part| test.contains(part))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_named_test_is_expected_to_be_skipped() {
        assert!(is_listed("drivers::firecracker_conforms", "tier:: firecracker"));
        assert!(!is_listed("drivers::qemu_conforms", "tier:: firecracker"));
        assert!(!is_listed("drivers::qemu_conforms", ""));
    }
}
