//! What a grant lets through. A server may decode or tidy a path in ways of its own, so one that could be read in two
//! ways is refused.

use mayfly_types::{Code, Error, Grant, Result, limits};
use percent_encoding::percent_decode_str;

/// Servers take these from a query or a body in place of the request's own method.
const OVERRIDES: [&str; 7] = [
    "_method",
    ".method",
    "_httpmethod",
    "$httpmethod",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
];

fn refusal(why: impl std::fmt::Display) -> Error {
    Code::Forbidden.with(why)
}

/// The text, and what each round of decoding makes of it.
pub fn decodings(text: &str) -> impl Iterator<Item = String> {
    let decode =
        |text: &String| Some(percent_decode_str(text).decode_utf8_lossy().into_owned()).filter(|next| next != text);
    std::iter::successors(Some(text.to_owned()), decode)
}

fn matches(pattern: &str, path: &str) -> bool {
    let mut wanted = pattern.split('/').peekable();
    let mut segments = path.split('/');
    while let Some(part) = wanted.next() {
        match segments.next() {
            Some(_) if part == "*" && wanted.peek().is_none() => return true,
            Some(segment) if part == segment || (part == "*" && !segment.is_empty()) => {}
            _ => return false,
        }
    }
    segments.next().is_none()
}

fn check_path(path: &str) -> Result<()> {
    let climbs = |segment: &str| {
        let name = segment.split([';', '?', '#']).next().unwrap_or_default().trim();
        !name.is_empty() && name.chars().all(|c| c == '.')
    };
    let is_odd =
        |c: char| c.is_control() || matches!(c, '\\' | '\u{fffd}' | '\u{ff0e}' | '\u{ff0f}' | '\u{2024}' | '\u{2025}');
    let is_unclear = |path: String| path.contains("//") || path.contains(is_odd) || path.split('/').any(climbs);
    if !path.starts_with('/') || path.contains('#') || decodings(path).count() > 3 || decodings(path).any(is_unclear) {
        return Err(refusal("the path must begin with / and have no `..`, `//`, `#`, backslash or control character"));
    }
    Ok(())
}

fn names_another_method(text: &str) -> bool {
    let is_part_of_name = |c: char| c.is_ascii_alphanumeric() || "_$-.".contains(c);
    // JSON can spell a letter as an escape.
    let json = serde_json::from_str::<serde_json::Value>(text).map(|json| json.to_string());
    let plain = decodings(json.as_deref().unwrap_or(text)).take(3).last().unwrap_or_default().to_ascii_lowercase();
    plain.split(|c| !is_part_of_name(c)).any(|word| OVERRIDES.contains(&word))
}

/// `target` is a path with its query. It must pass every one of `grants`.
pub fn check_http(grants: &[Grant], method: &str, target: &str, body: &[u8]) -> Result<()> {
    limits::filled("path", target, limits::URL_BYTES)?;
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    check_path(path)?;
    if query.contains(char::is_control) {
        return Err(refusal("the query has a control character that is not escaped"));
    }
    let mut lists = grants.iter().filter_map(|grant| grant.methods.as_ref());
    if let Some(allowed) = lists.clone().find(|list| !list.iter().any(|one| one.eq_ignore_ascii_case(method))) {
        return Err(refusal(format!("{method:.20} is not allowed: only {}", allowed.join(", "))));
    }
    // A pattern may be written encoded or not, but each reading of the path must fit it.
    let fits = |pattern: &String| {
        decodings(path)
            .all(|path| decodings(pattern).any(|pattern| matches(&pattern, &path)) || is_spelling(pattern, &path))
    };
    if let Some(allowed) = grants.iter().filter_map(|grant| grant.paths.as_ref()).find(|list| !list.iter().any(fits)) {
        return Err(refusal(format!("the path is not allowed: only {}", allowed.join(", "))));
    }
    if matches!(method, "GET" | "HEAD" | "OPTIONS") && !body.is_empty() {
        return Err(refusal(format!("a {method} request cannot have a body")));
    }
    let allows_all_writes = lists.all(|list| {
        ["PUT", "PATCH", "DELETE"].iter().all(|write| list.iter().any(|one| one.eq_ignore_ascii_case(write)))
    });
    if names_another_method(query) || (!allows_all_writes && names_another_method(&String::from_utf8_lossy(body))) {
        return Err(refusal("the request names another method in its query or body"));
    }
    Ok(())
}

/// Whether the path fits once its segments are decoded, each by itself.
fn is_spelling(pattern: &str, path: &str) -> bool {
    let plain = |segment| percent_decode_str(segment).decode_utf8_lossy().replace('/', "%2F");
    matches(pattern, &path.split('/').map(plain).collect::<Vec<_>>().join("/"))
}

pub fn allows_tool(grants: &[Grant], tool: &str) -> bool {
    grants.iter().filter_map(|grant| grant.tools.as_ref()).all(|list| list.iter().any(|allowed| allowed == tool))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn grants(methods: &[&str], paths: &[&str]) -> [Grant; 2] {
        let list = |entries: &[&str]| Some(entries.iter().map(|entry| entry.to_string()).collect());
        [Grant { methods: list(methods), ..Grant::default() }, Grant { paths: list(paths), ..Grant::default() }]
    }

    #[test]
    fn only_what_both_lists_name_gets_through() {
        let grants = grants(&["GET", "post"], &["/repos/*/issues", "/docs/*", "/my files", "/p/a%2Fb/*"]);
        for target in ["/repos/a/issues?q=a_method", "/docs/", "/docs/a/b%2Fc", "/my%20files", "/p/a%2Fb/x"] {
            assert_eq!(check_http(&grants, "GET", target, b""), Ok(()), "{target}");
        }
        let targets = "/docs /docsx/a /repos/a/b/issues /repos/a%2Fkeys%3F/issues /docs/../admin /docs/%2e%2e/admin \
                       /docs/%252e%252e%252fadmin /docs/..;/admin /docs/a\\b //evil.test/docs/ http://evil.test/docs/ \
                       @evil.test/docs/ /docs/a%0d%0aHost:x /docs/%c0%ae%c0%ae/x /docs/a#b /docs/a?_method=DELETE \
                       /docs/a?x=1&%5Fmethod=PUT /docs/a?X-HTTP-Method-Override=PUT /docs/a?_met\thod=PUT /docs/a?.method=PUT";
        for target in targets.split(' ') {
            assert!(check_http(&grants, "GET", target, b"").is_err(), "{target}");
        }
        for (method, body) in
            [("DELETE", ""), ("GET", "a"), ("POST", "_method=DELETE"), ("POST", r#"{"\u005fmethod":"PUT"}"#)]
        {
            assert_eq!(check_http(&grants, method, "/docs/a", body.as_bytes()).unwrap_err().code, Code::Forbidden);
        }
        assert_eq!(check_http(&grants, "POST", "/docs/a", br#"{"payment_method":"card"}"#), Ok(()));
    }

    proptest! {
        #[test]
        fn what_passes_stays_below_its_pattern(rest in "(/|\\.|%2e|%2f|%25|2e|\\\\|;|a|\t| |@|\\?){0,12}") {
            let target = format!("/docs/{rest}");
            if check_http(&grants(&["GET"], &["/docs/*"]), "GET", &target, b"").is_ok() {
                for read in decodings(target.split('?').next().unwrap()) {
                    let url = reqwest::Url::parse(&format!("http://a.test/base{read}")).unwrap();
                    prop_assert!(url.path().starts_with("/base/docs/"), "{}", url);
                }
            }
        }
    }
}
