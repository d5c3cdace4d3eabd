//! The names that a run's input and output files may have.

use mayfly_types::{Error, Result, limits};

const MAX_NAME_BYTES: usize = 1024;
const MAX_SEGMENT_BYTES: usize = 255;

/// Refuses anything but a relative path that stays within its directory.
pub fn check(name: &str) -> Result<()> {
    limits::filled("a file's name", name, MAX_NAME_BYTES)?;
    let is_bad_segment = |segment: &str| matches!(segment, "" | "." | "..") || segment.len() > MAX_SEGMENT_BYTES;
    let is_bad_character = |c: char| c.is_control() || c == '\\';
    if name.split('/').any(is_bad_segment) || name.contains(is_bad_character) {
        return Err(Error::invalid(format!("{:?} is not a plain relative path", format!("{name:.200}"))));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_relative_path_is_a_name() {
        assert_eq!(check("reports/2026 é.csv"), Ok(()));
        for name in ["", "/a", "a/", "a//b", "./a", "a/../b", "a\\b", "a\nb", &"a".repeat(256)] {
            assert!(check(name).is_err(), "{name:?}");
        }
    }
}
