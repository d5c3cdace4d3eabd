//! Finds the line that a fault is on.

use toml::de::{DeTable, DeValue};

/// A line is quoted only up to this length, which no key or certificate fits.
const QUOTED_BYTES: usize = 100;

/// Finds where the key at a dotted path begins, or else the nearest of its parents. An array's items are numbered.
pub fn offset_of(text: &str, path: &str) -> Option<usize> {
    let root = DeTable::parse(text).ok()?;
    let document = DeValue::Table(root.into_inner());
    let mut value = &document;
    let mut offset = None;
    for part in path.split('.') {
        let child = match part.parse::<usize>() {
            Ok(index) => value.get(index),
            Err(_) => value.get(part),
        };
        let Some(child) = child else { break };
        value = child.get_ref();
        offset = Some(child.span().start);
    }
    offset
}

/// Puts the number of the line at `offset` before `why`, and the line itself unless it may hold a secret.
pub fn explain(text: &str, offset: Option<usize>, why: &str) -> String {
    let why = without_value(why);
    let Some(before) = offset.and_then(|offset| text.as_bytes().get(..offset)) else { return why };
    let index = before.iter().filter(|byte| **byte == b'\n').count();
    let number = index + 1;
    let line = text.lines().nth(index).unwrap_or_default().trim();
    let headings = text.lines().take(number).filter(|line| line.trim().starts_with('['));
    let section = headings.last().unwrap_or_default();
    if may_be_secret(section, line) || line.is_empty() || line.len() > QUOTED_BYTES {
        return format!("line {number}: {why}");
    }
    format!("line {number} ({line}): {why}")
}

/// Removes the value that serde quotes when it has the wrong type, because it may be a secret.
fn without_value(why: &str) -> String {
    match why.strip_prefix("invalid type: ").and_then(|rest| rest.rsplit_once(", expected ")) {
        Some((_value, expected)) => format!("expected {expected}"),
        None => format!("{why:.400}"),
    }
}

fn may_be_secret(section: &str, line: &str) -> bool {
    section.contains("tls")
        || ["tls", "key", "KEY", "proxy", "token", "password", "mfj_", "@"].iter().any(|word| line.contains(word))
}
