//! Explains a machine's failure with what its VMM logged.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::anyhow;

const MAX_QUOTED_BYTES: u64 = 600;
const MAX_QUOTED_LINES: usize = 3;

/// Adds the start of the VMM's log to an error, because that is where a VMM says why it gave up.
pub fn with_vmm_log(error: anyhow::Error, directory: &Path) -> anyhow::Error {
    let log = match read_start(directory) {
        Ok(log) if !log.is_empty() => log,
        _ => return error,
    };
    let text = String::from_utf8_lossy(&log);
    let lines: Vec<_> = text.lines().take(MAX_QUOTED_LINES).collect();
    anyhow!("{error:#} (the VMM said: {})", lines.join("; "))
}

fn read_start(directory: &Path) -> io::Result<Vec<u8>> {
    let mut log = Vec::new();
    File::open(directory.join(mayfly_vmm::LOG))?.take(MAX_QUOTED_BYTES).read_to_end(&mut log)?;
    Ok(log)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_lines_of_a_log_are_quoted_if_there_are_any() {
        let directory = tempfile::tempdir().unwrap();
        let explained = || with_vmm_log(anyhow!("it died"), directory.path()).to_string();
        assert_eq!(explained(), "it died");

        std::fs::write(directory.path().join(mayfly_vmm::LOG), "one\ntwo\nthree\nfour\n").unwrap();
        assert_eq!(explained(), "it died (the VMM said: one; two; three)");
    }
}
