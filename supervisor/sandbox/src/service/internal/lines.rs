//! Cuts a command's output into lines for a log, and keeps the last of them for an error.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::Mutex;

use mayfly_types::Error;
use mayfly_util::lock;

/// A longer line is logged in parts.
const MAX_LINE_BYTES: usize = 8192;
const TAIL_LINES: usize = 20;

/// Takes each line of a command's output.
pub type Log<'a> = &'a (dyn Fn(&str) + Send + Sync);

/// Holds the unfinished line of one stream of output.
#[derive(Default)]
pub struct LineBuffer {
    pending: Vec<u8>,
}

impl LineBuffer {
    /// Takes in more output, and logs each line that is whole or has grown too long.
    pub fn push(&mut self, bytes: &[u8], log: Log<'_>) {
        self.pending.extend(bytes);

        let mut rest = &self.pending[..];
        loop {
            let newline = rest.iter().take(MAX_LINE_BYTES).position(|byte| *byte == b'\n');
            let (line, after) = match newline {
                Some(end) => (&rest[..end], &rest[end + 1..]),
                None if rest.len() >= MAX_LINE_BYTES => rest.split_at(MAX_LINE_BYTES),
                None => break,
            };
            log(&String::from_utf8_lossy(line));
            rest = after;
        }
        self.pending.drain(..self.pending.len() - rest.len());
    }

    /// Logs what is left once the stream has ended.
    pub fn finish(self, log: Log<'_>) {
        if !self.pending.is_empty() {
            log(&String::from_utf8_lossy(&self.pending));
        }
    }
}

/// The last lines of a command's output, for the error if it fails.
#[derive(Default)]
pub struct Tail(Mutex<VecDeque<String>>);

impl Tail {
    pub fn push(&self, line: &str) {
        let mut lines = lock(&self.0);
        lines.push_back(line.into());
        if lines.len() > TAIL_LINES {
            lines.pop_front();
        }
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }

    /// Takes another tail's lines in place of these.
    pub(super) fn replace(&self, other: Self) {
        *lock(&self.0) = std::mem::take(&mut lock(&other.0));
    }

    /// Gives the error that says `what` went wrong, followed by the lines.
    pub fn after(&self, what: impl Display) -> Error {
        let mut text = what.to_string();
        for line in lock(&self.0).iter() {
            text.push('\n');
            text.push_str(line);
        }
        Error::invalid(text)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn lines_of(output: &[u8], piece_bytes: usize) -> Vec<String> {
        let logged = Mutex::new(Vec::new());
        let log = |line: &str| logged.lock().unwrap().push(line.to_owned());
        let mut buffer = LineBuffer::default();
        for piece in output.chunks(piece_bytes) {
            buffer.push(piece, &log);
        }
        buffer.finish(&log);
        logged.into_inner().unwrap()
    }

    proptest! {
        #[test]
        fn lines_do_not_depend_on_how_output_is_cut(text in "[aé\n]{0,40}", size in 1..9usize) {
            prop_assert_eq!(lines_of(text.as_bytes(), size), text.lines().collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_long_line_is_logged_in_parts() {
        let lines = lines_of(&[b'a'; MAX_LINE_BYTES + 5], 1000);

        assert_eq!(Vec::from_iter(lines.iter().map(String::len)), [MAX_LINE_BYTES, 5]);
    }

    #[test]
    fn an_error_ends_with_the_last_lines() {
        let tail = Tail::default();
        for number in 0..=TAIL_LINES {
            tail.push(&number.to_string());
        }

        let message = tail.after("it failed").error;
        assert!(message.starts_with("it failed\n1\n2\n") && message.ends_with("\n20"), "{message}");
    }
}
