//! Keeps `secret_env` values out of the console log, and so out of receipts and the ledger.

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use mayfly_types::limits;

const MASK: &[u8] = b"[secret]";
/// A shorter line of a secret with several, such as a lone brace, says nothing and is everywhere.
const MIN_LINE: usize = 4;

/// Masks secrets in a stream of bytes. It works on whole lines, so that a secret which arrives in two pieces is still found.
#[derive(Default)]
pub struct Redactor {
    secrets: Option<AhoCorasick>,
    /// An unfinished line.
    held: Vec<u8>,
}

/// Gives the lines of a secret that are to be masked.
fn patterns_of(secret: &str) -> impl Iterator<Item = String> {
    let shortest = if secret.trim().contains('\n') { MIN_LINE } else { 1 };
    let lines = secret.split('\n').map(|line| line.trim().replace('\r', ""));
    lines.filter(move |line| line.len() >= shortest)
}

impl Redactor {
    pub fn new(secrets: &[String]) -> anyhow::Result<Self> {
        let patterns: Vec<String> = secrets.iter().flat_map(|secret| patterns_of(secret)).collect();
        if patterns.is_empty() {
            return Ok(Self::default());
        }

        let matcher = AhoCorasick::builder()
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .match_kind(MatchKind::LeftmostLongest)
            .build(&patterns)?;
        Ok(Self { secrets: Some(matcher), held: Vec::new() })
    }

    /// Takes in more bytes, and gives what is safe to show. With `last`, nothing is held back.
    pub fn push(&mut self, bytes: impl IntoIterator<Item = u8>, last: bool) -> Vec<u8> {
        self.held.extend(bytes);
        let Some(secrets) = &self.secrets else { return std::mem::take(&mut self.held) };

        let complete = if last {
            self.held.len()
        } else {
            self.held.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1)
        };
        let mut safe = Vec::new();
        secrets.replace_all_with_bytes(&self.held[..complete], &mut safe, |_, _, safe| {
            safe.extend(MASK);
            true
        });

        // The log would not keep the start of an endless line either.
        let excess = self.held.len().saturating_sub(limits::CONSOLE_BYTES);
        self.held.drain(..complete.max(excess));
        safe
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_split_lets_a_secret_through(text in "(token|token-long|KEY1|KEY2|\\{|[ a\n]){0,20}", size in 1..9usize) {
            let mut redactor = Redactor::new(&["token".into(), "token-long".into(), "{\nKEY1\r\nKEY2\n".into(), String::new()]).unwrap();
            let mut shown: Vec<u8> = text.as_bytes().chunks(size).flat_map(|piece| redactor.push(piece.to_vec(), false)).collect();
            shown.extend(redactor.push([], true));
            let expected = ["token-long", "token", "KEY1", "KEY2"].iter().fold(text, |text, secret| text.replace(secret, "[secret]"));
            prop_assert_eq!(String::from_utf8(shown).unwrap(), expected);
        }
    }
}
