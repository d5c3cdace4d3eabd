//! How a callback is signed, and when it is tried again.

use std::time::Duration;

use base64::Engine;
use base64::engine::DecodePaddingMode;
use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig, STANDARD};
use ring::hmac;

/// The delays double from a second up to an hour, so this many attempts take about a day.
const MAX_ATTEMPTS: usize = 36;
const MAX_DELAY_SECONDS: u64 = 3600;
/// The status with which a receiver asks for no more attempts.
const GONE: u16 = 410;

pub fn is_delivered(status: Option<u16>) -> bool {
    matches!(status, Some(200..300))
}

/// How long to wait after an attempt that got `status`, or `None` if there is to be no other.
pub fn retry_delay(earlier_attempts: usize, status: Option<u16>) -> Option<Duration> {
    if is_delivered(status) || status == Some(GONE) || earlier_attempts + 1 >= MAX_ATTEMPTS {
        return None;
    }
    let seconds: u64 = 1 << earlier_attempts.min(20);
    Some(Duration::from_secs(seconds.min(MAX_DELAY_SECONDS)))
}

fn sign(key: &[u8], text: &str) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes())
}

/// The key that a Standard Webhooks library gets by reading the secret as base64.
fn decoded_key(secret: &str) -> Option<Vec<u8>> {
    let encoded = secret.strip_prefix("whsec_").unwrap_or(secret);
    let digits = encoded.replace(|c: char| !c.is_ascii_alphanumeric() && !"+/".contains(c), "");
    // Anybody could sign with a key that has next to nothing left in it.
    if digits.len() * 2 < secret.len() {
        return None;
    }
    let lenient = GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent);
    GeneralPurpose::new(&base64::alphabet::STANDARD, lenient).decode(&digits).ok()
}

/// The headers that sign `body`. A Standard Webhooks library reads a secret as base64, or as bytes if it is told to, so
/// there is a signature for each reading.
pub fn signature_headers(secret: &str, id: &str, unix_time: i64, body: &str) -> [(&'static str, String); 4] {
    let keys = decoded_key(secret).into_iter().chain([secret.as_bytes().into()]);
    let signed_text = format!("{id}.{unix_time}.{body}");
    let standard: Vec<_> = keys.map(|key| format!("v1,{}", STANDARD.encode(sign(&key, &signed_text)))).collect();
    let ephemeral = hex::encode(sign(secret.as_bytes(), &format!("{unix_time}.{body}")));
    [
        ("x-ephemeral-signature", format!("t={unix_time},v1={ephemeral}")),
        ("webhook-id", id.into()),
        ("webhook-timestamp", unix_time.to_string()),
        ("webhook-signature", standard.join(" ")),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempts_back_off_for_about_a_day_unless_the_receiver_ends_them() {
        let delays: Vec<_> = (0..).map_while(|earlier| retry_delay(earlier, Some(500))).collect();
        assert_eq!(delays.len(), MAX_ATTEMPTS - 1);
        assert_eq!(delays[..3], [1, 2, 4].map(Duration::from_secs));
        assert_eq!(delays.iter().sum::<Duration>().as_secs() / 3600, 24);
        assert_eq!(retry_delay(0, Some(204)), None);
        assert_eq!(retry_delay(0, Some(GONE)), None);
    }

    #[test]
    fn a_secret_that_is_hardly_base64_signs_only_as_bytes() {
        let count = |secret| signature_headers(secret, "msg_1", 0, "{}")[3].1.split(' ').count();
        assert_eq!(count("whsec_c2VjcmV0IGtleSBieXRlcw=="), 2);
        assert_eq!(count("!!!!!!!!!!!!abcd"), 1);
    }
}
