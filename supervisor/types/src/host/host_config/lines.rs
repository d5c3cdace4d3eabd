//! Finds the line that a fault is on.

use toml::de::{DeTable, DeValue};

/// A line is quoted only up to this length, which no key or certificate fits.
const QUOTED_BYTES: usize = 100;

/// Where the key at a dotted path begins, or else the nearest of its parents. An array's items are numbered.
pub fn offset_of(text: &str, path: &str) -> Option<usize> {
    let document = DeValue::Table(DeTable::parse(text).ok()?.into_inner());
    let mut value = &document;
    let mut offset = None;
    for part in path.split('.') {
        let Some(found) = part.parse::<usize>().map_or_else(|_| value.get(part), |index| value.get(index)) else {
            break;
        };
        value = found.get_ref();
        offset = Some(found.span().start);
    }
    offset
}

pub fn explain(text: &str, offset: Option<usize>, why: &str) -> String {
    // serde quotes a value of the wrong type.
    let expected = why.strip_prefix("invalid type: ").and_then(|rest| rest.rsplit_once(", expected "));
    let why = expected.map_or_else(|| format!("{why:.400}"), |(_, expected)| format!("expected {expected}"));
    let Some(before) = offset.and_then(|offset| text.as_bytes().get(..offset)) else { return why };
    let index = before.iter().filter(|byte| **byte == b'\n').count();
    let line = text.lines().nth(index).unwrap_or_default().trim();
    let section = text.lines().take(index + 1).filter(|line| line.trim().starts_with('[')).last().unwrap_or_default();
    let may_be_secret =
        section.contains("tls") || ["tls", "key", "KEY", "proxy", "@"].iter().any(|word| line.contains(word));
    if may_be_secret || line.is_empty() || line.len() > QUOTED_BYTES {
        return format!("line {}: {why}", index + 1);
    }
    format!("line {} ({line}): {why}", index + 1)
}
