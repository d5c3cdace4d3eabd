//! What must not pass between a visitor and a guest, in either direction.

use axum::http::{HeaderMap, HeaderValue, Method, header};
use mayfly_types::{Code, Result, Visibility};

const COOKIE: &str = "mayfly-preview";
/// Browsers let only the very host set such a cookie, and only over HTTPS.
const SECURE_COOKIE: &str = "__Host-mayfly-preview";
const KEY_PREFIX: &str = "mf_";
/// Where E2B's SDKs send a key, and their spelling of its start.
const E2B_KEY: (&str, &str) = ("x-api-key", "e2b_");
/// These headers reach past the one origin, to its siblings or to the API's listener.
const FAR_REACHING: [&str; 3] = ["clear-site-data", "alt-svc", "strict-transport-security"];

/// Makes a pass's cookie. It has no `Domain`, so it goes to this host alone.
pub fn cookie(pass: &str, seconds: i64, is_secure: bool) -> String {
    let (name, secure) = if is_secure { (SECURE_COOKIE, "; Secure") } else { (COOKIE, "") };
    format!("{name}={pass}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax{secure}")
}

fn split(pair: &[u8]) -> (&[u8], &[u8]) {
    let (name, value) = pair.split_at(pair.iter().position(|byte| *byte == b'=').unwrap_or(pair.len()));
    (name.trim_ascii(), value.get(1..).unwrap_or_default().trim_ascii())
}

fn is_ours(name: &[u8]) -> bool {
    [COOKIE, SECURE_COOKIE].iter().any(|ours| name.eq_ignore_ascii_case(ours.as_bytes()))
}

/// Rewrites each value of a header, as its parts between semicolons. One with no part left is dropped.
fn rewrite(headers: &mut HeaderMap, name: header::HeaderName, mut change: impl FnMut(&mut Vec<&[u8]>)) {
    let values: Vec<_> = headers.get_all(&name).iter().cloned().collect();
    headers.remove(&name);
    for value in values {
        let mut parts: Vec<_> = value.as_bytes().split(|byte| *byte == b';').collect();
        change(&mut parts);
        if let Ok(value) = HeaderValue::from_bytes(parts.join(&b';').trim_ascii())
            && !value.is_empty()
        {
            headers.append(&name, value);
        }
    }
}

/// Removes Mayfly's own from a request, and gives the key and the passes. The application's stay.
pub fn take_credentials(headers: &mut HeaderMap) -> (Option<String>, Vec<String>) {
    let mut key = None;
    let mut passes = Vec::new();
    rewrite(headers, header::AUTHORIZATION, |parts| {
        let text = String::from_utf8_lossy(parts[0]);
        if let Some(secret) = text.split_whitespace().nth(1).filter(|secret| secret.starts_with(KEY_PREFIX)) {
            key = Some(secret.to_owned());
            parts.clear();
        }
    });
    rewrite(headers, header::HeaderName::from_static(E2B_KEY.0), |parts| {
        if [KEY_PREFIX, E2B_KEY.1].iter().any(|prefix| parts[0].starts_with(prefix.as_bytes())) {
            parts.clear();
        }
    });
    rewrite(headers, header::COOKIE, |pairs| {
        let ours = pairs.extract_if(.., |pair| is_ours(split(pair).0));
        passes.extend(ours.map(|pair| String::from_utf8_lossy(split(pair).1).into_owned()));
    });
    (key, passes)
}

/// Browsers send the cookie with whatever a sibling's page asks for. Following a link is all that another page may do.
pub fn require_own_page(method: &Method, headers: &HeaderMap, origin: &str) -> Result<()> {
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_own = |url: &str| url.strip_prefix(origin).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
    let is_allowed = match (text("sec-fetch-site"), text("origin")) {
        (Some("same-origin" | "none"), _) => true,
        (Some(_), _) => method == Method::GET && text("sec-fetch-dest") == Some("document"),
        // Over plain HTTP, and for a WebSocket, they say less.
        (None, Some(from)) => is_own(from),
        (None, None) => {
            text("referer").is_none_or(is_own)
                || method == Method::GET && headers.contains_key("upgrade-insecure-requests")
        }
    };
    is_allowed.then_some(()).ok_or_else(|| Code::Forbidden.with("another site's page cannot use this preview"))
}

/// Keeps a guest's response to its own origin.
pub fn confine(headers: &mut HeaderMap, visibility: Visibility) {
    rewrite(headers, header::SET_COOKIE, |parts| {
        // With no name, a browser sends the value back as if it were the whole pair.
        let (name, value) = split(parts[0]);
        let mut is_first = true;
        let is_forged = is_ours(name) || name.is_empty() && is_ours(split(value).0);
        parts.retain(|part| {
            !is_forged && (std::mem::take(&mut is_first) || !split(part).0.eq_ignore_ascii_case(b"domain"))
        });
    });
    for name in FAR_REACHING {
        headers.remove(name);
    }
    // Otherwise two previews could agree to share a `document.domain`.
    headers.insert("origin-agent-cluster", HeaderValue::from_static("?1"));
    if visibility == Visibility::Private {
        // A cache in front would serve it to strangers.
        let directives = headers
            .get_all(header::CACHE_CONTROL)
            .iter()
            .flat_map(|value| value.to_str().unwrap_or_default().split(','));
        let is_shared =
            |directive: &String| ["public", "s-maxage", "private"].iter().any(|word| directive.starts_with(word));
        let own =
            directives.map(|directive| directive.trim().to_ascii_lowercase()).filter(|directive| !is_shared(directive));
        let control = HeaderValue::try_from(own.chain(["private".into()]).collect::<Vec<_>>().join(", "));
        headers.insert(header::CACHE_CONTROL, control.unwrap_or(HeaderValue::from_static("private")));
        headers.append(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static("frame-ancestors 'self'"));
        headers.insert("cross-origin-resource-policy", HeaderValue::from_static("same-origin"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(pairs: &[(&'static str, &'static str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), HeaderValue::from_static(value))).collect()
    }

    #[test]
    fn only_our_credentials_are_taken() {
        let mut headers = map(&[
            ("authorization", "bearer  mf_key"),
            ("authorization", "Bearer theirs"),
            ("cookie", "mayfly-preview=a; app=1;__Host-mayfly-preview = b"),
            ("cookie", "mayfly-preview=c"),
            ("x-api-key", "e2b_key"),
        ]);
        assert_eq!(take_credentials(&mut headers), (Some("mf_key".into()), ["a", "b", "c"].map(Into::into).into()));
        assert_eq!(headers, map(&[("authorization", "Bearer theirs"), ("cookie", "app=1")]));
    }

    #[test]
    fn a_guests_cookies_stay_on_its_host() {
        let cookies =
            ["a=1; DOMAIN =.test; Path=/", "domain=mine;Domain=test", "mayfly-preview=x", "=mayfly-preview=x"];
        let mut headers = map(&cookies.map(|cookie| ("set-cookie", cookie)));
        confine(&mut headers, Visibility::Public);
        assert_eq!(Vec::from_iter(headers.get_all("set-cookie")), ["a=1; Path=/", "domain=mine"]);
    }

    #[test]
    fn no_shared_cache_keeps_a_private_page() {
        let mut headers = map(&[("cache-control", "Public, max-age=9"), ("cache-control", "s-maxage=9")]);
        confine(&mut headers, Visibility::Private);
        assert_eq!(Vec::from_iter(headers.get_all("cache-control")), ["max-age=9, private"]);
    }

    #[test]
    fn another_page_can_only_link_to_it() {
        let allows = |method, pairs: &[_]| require_own_page(&method, &map(pairs), "https://1-s.test").is_ok();
        let link = [("sec-fetch-site", "same-site"), ("sec-fetch-dest", "document")];
        assert!(allows(Method::GET, &link) && !allows(Method::POST, &link) && allows(Method::POST, &[]));
        assert!(!allows(Method::GET, &[("sec-fetch-site", "same-site"), ("sec-fetch-dest", "iframe")]));
        assert!(allows(Method::GET, &[("origin", "https://1-s.test")]));
        for from in ["https://1-s.test.evil", "https://2-s.test", "null"] {
            assert!(!allows(Method::GET, &[("origin", from)]) && !allows(Method::GET, &[("referer", from)]), "{from}");
        }
    }
}
