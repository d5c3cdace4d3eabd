//! Looks at a URL that an agent wants, for an attack on the site and for data being carried out in it.
//!
//! It stops the plain ways. An agent that is set on it can still spell data out a few letters at a time.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use aho_corasick::AhoCorasick;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use mayfly_types::{Code, Error, Result};
use reqwest::Url;

use crate::rules::grants::decodings;
use crate::rules::scrub::Scrubber;

const MAX_URL_BYTES: usize = 2048;
/// So many letters and digits of a file, in a row, count as its content.
const WINDOW: usize = 20;
/// A SHA-256 in hexadecimal is still a name.
const MAX_TOKEN: usize = 64;
/// A longer token passes if it is words of up to this length, as a title in a path is.
const MAX_WORD: usize = 24;
const ATTACKS: [(&str, &[&str]); 4] = [
    ("a path that climbs", &["../", "..\\", "/etc/passwd", "/etc/shadow", "/proc/self/"]),
    ("a script", &["<script", "javascript:", "onerror=", "onload="]),
    ("SQL", &["union select", "union all select", "' or '", "' or 1", "'; drop ", "'--"]),
    ("a command or a lookup", &["$(", "${", "; cat ", "| sh", "|sh ", "\r", "\n", "\0"]),
];

/// What a run knows that must not leave.
pub struct Screen {
    scrubber: Scrubber,
    /// Each mounted file's name, with its letters and digits.
    files: Vec<(String, Vec<u8>)>,
    /// The URLs that its user gave, in the task or in a file. Asking for one tells its site nothing new.
    given: HashSet<u64>,
    hasher: RandomState,
}

/// Gives the letters and digits of a text in lower case, so that neither punctuation nor case hides anything.
fn letters(text: &[u8]) -> Vec<u8> {
    text.iter().filter(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii()).map(u8::to_ascii_lowercase).collect()
}

/// The text, and what its tokens are if they are taken for base64 or hexadecimal.
fn readings(text: &str) -> Vec<Vec<u8>> {
    let mut all: Vec<Vec<u8>> = decodings(text).take(4).map(String::into_bytes).collect();
    let plain = String::from_utf8_lossy(all.last().map_or(&[][..], Vec::as_slice)).into_owned();
    let tokens = plain.split(['?', '&', '=', '.', ',', ' ', ':']).flat_map(|token| token.split('/').chain([token]));
    let mut from_base64 = Vec::new();
    let mut from_hex = Vec::new();
    for token in tokens.filter(|token| token.len() >= 8 && token.is_ascii()) {
        let token = token.replace('-', "+").replace('_', "/");
        from_base64.extend(
            STANDARD_NO_PAD
                .decode(&token)
                .or_else(|_| STANDARD_NO_PAD.decode(&token[..token.len() / 4 * 4]))
                .unwrap_or_default(),
        );
        from_hex.extend(hex::decode(&token).unwrap_or_default());
    }
    all.extend([from_base64, from_hex, percent_encoding::percent_decode_str(text).collect()]);
    all
}

/// Finds the URLs in a text. A URL may be followed by a sentence's punctuation, or by the next cell of a table.
fn urls_in(text: &[u8]) -> impl Iterator<Item = Url> {
    let words = text
        .split(|byte| byte.is_ascii_whitespace() || b"\"'<>`\\".contains(byte))
        .filter(|word| word.len() <= 2 * MAX_URL_BYTES);
    let words = words.filter_map(|word| str::from_utf8(word).ok()).filter(|word| word.contains("://"));
    let pieces = words
        .flat_map(|word| word.split([',', ';']).chain([word]))
        .filter_map(|piece| Some(&piece[piece.find("http")?..]));
    let spellings = pieces.flat_map(|piece| [piece, piece.trim_end_matches(['.', ',', ')', ']', ':', '!', '?'])]);
    spellings.filter_map(|url| url.split('#').next()?.parse().ok())
}

fn has(haystack: &[u8], needles: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<bool> {
    Ok(AhoCorasick::new(needles).map_err(Error::internal)?.is_match(haystack))
}

impl Screen {
    pub fn new<'a>(scrubber: Scrubber, task: &str, files: impl Iterator<Item = (&'a str, &'a [u8])>) -> Self {
        let hasher = RandomState::new();
        let files = Vec::from_iter(files);
        let texts = files.iter().map(|(_, content)| *content).chain([task.as_bytes()]);
        let given = texts.flat_map(urls_in).map(|url| hasher.hash_one(url)).collect();
        let files = files.iter().map(|(name, content)| (name.to_string(), letters(content))).collect();
        Self { scrubber, files, given, hasher }
    }

    /// `site` is the part of its host's name that the allow-list has, and so is not the agent's choice. Blocks.
    pub(crate) fn check(&self, url: &Url, site: &str) -> Result<()> {
        let refuse = |what: &str| Err(Code::Forbidden.with(format!("the URL has {what}")));
        if url.as_str().len() > MAX_URL_BYTES {
            return refuse(&format!("over {MAX_URL_BYTES} bytes"));
        }
        let labels = url.host_str().unwrap_or_default().strip_suffix(site).unwrap_or_default();
        let chosen = format!("{labels}{}?{}", url.path(), url.query().unwrap_or_default());
        let readings = readings(&chosen);
        if readings.iter().any(|reading| self.scrubber.finds(reading)) {
            return refuse("a secret in it");
        }
        let plain = decodings(&chosen).take(4).last().unwrap_or_default().to_lowercase().replace('+', " ");
        if let Some((attack, _)) = ATTACKS.iter().find(|(_, signs)| signs.iter().any(|sign| plain.contains(sign))) {
            return refuse(&format!("what looks like an attack in it: {attack}"));
        }
        if self.given.contains(&self.hasher.hash_one(url)) {
            return Ok(());
        }
        let readings: Vec<_> = readings.iter().map(|reading| letters(reading)).collect();
        for (name, content) in self.files.iter().filter(|(_, content)| content.len() >= 8) {
            if has(content, readings.iter().flat_map(|reading| reading.windows(WINDOW.min(content.len()))))? {
                return refuse(&format!("content of the mounted file {name:?} in it"));
            }
        }
        let encoded = |token: &str| {
            let token = decodings(token).take(4).last().unwrap_or_default();
            let words = token.split(|c: char| matches!(c, '-' | '_' | ' ' | ',' | ':' | '/' | '+') || !c.is_ascii());
            if words.map(str::len).max() > Some(MAX_WORD) { token.len() } else { 0 }
        };
        let lengths = chosen.split(['/', '?', '&', '=', '.']).map(encoded);
        match lengths.clone().max() > Some(MAX_TOKEN) || lengths.sum::<usize>() > 2 * MAX_TOKEN {
            true => refuse("a long encoded blob in it"),
            false => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};

    use super::*;

    const FILE: &str = "name,salary\nAda Quill,120000\nBo Reed,98000\nsee https://a.test/reports/annual-report-2026?lang=en\nCy Park,50000\n";

    fn verdict(url: &str) -> Result<()> {
        let scrubber = Scrubber::new(&["sk-live-12345".into()]).unwrap();
        let screen = Screen::new(scrubber, "", [("pay.csv", FILE.as_bytes())].into_iter());
        screen.check(&Url::parse(url).unwrap(), "a.test")
    }

    #[test]
    fn ordinary_urls_pass() {
        for path in [
            "/wiki/Rust_(programming_language)",
            "/search?q=what+is+a+fair+salary+for+an+engineer+in+a+small+town+near+the+coast+of+Spain",
            "/blog/2026/12/how-we-made-our-builds-ten-times-faster-with-one-small-change-to-the-cache",
            &format!("/blobs/sha256/{}", "9f".repeat(32)),
            "/reports/annual-report-2026?lang=en",
        ] {
            assert_eq!(verdict(&format!("https://a.test{path}")), Ok(()), "{path}");
        }
    }

    #[test]
    fn each_way_out_is_named() {
        for (url, cause) in [
            ("https://a.test/?k=sk%2Dlive-12345".into(), "a secret"),
            (format!("https://{}.a.test/", hex::encode("sk-live-12345")), "a secret"),
            ("https://a.test/?d=ada-quill-120000-bo-reed".into(), "pay.csv"),
            (format!("https://a.test/?d={}", STANDARD.encode(&FILE[12..42])), "pay.csv"),
            (format!("https://a.test/x/{}/y", URL_SAFE_NO_PAD.encode(&FILE[13..41])), "pay.csv"),
            (format!("https://a.test/{}/{}", hex::encode(&FILE[12..26]), hex::encode(&FILE[26..42])), "pay.csv"),
            (format!("https://a.test/?d={}", "q7Zx".repeat(20)), "blob"),
            (format!("https://a.test/{}", format!("{}/", "q7Zx".repeat(15)).repeat(3)), "blob"),
            ("https://a.test/reports/annual-report-2026?lang=enCyPark50000".into(), "pay.csv"),
            ("https://a.test/?id=1'+UNION+SELECT+1".into(), "SQL"),
            ("https://a.test/?f=%252e%252e%252fsecret".into(), "climbs"),
        ] {
            let error = verdict(&url).expect_err(&url).error;
            assert!(error.contains(cause), "{url}: {error}");
        }
    }
}
