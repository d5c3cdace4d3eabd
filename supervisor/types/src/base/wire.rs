//! Helpers for how values are spelt in JSON and in queries.

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};

/// Reads `null` as the default, because some clients spell an absent field that way.
pub(crate) fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// Reads a boolean in a query, which some clients send as a number.
pub fn switch<'de, D: Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
    match &*String::deserialize(from)? {
        "true" | "1" => Ok(true),
        "false" | "0" | "" => Ok(false),
        _ => Err(serde::de::Error::custom("expected true, false, 1 or 0")),
    }
}

/// Tells a field that is null from one that is absent.
pub(crate) fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}

/// Reads an expiry that is present: a time, or `None` for `null` and `"never"`.
pub(crate) fn time_or_never<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Option<Timestamp>>, D::Error> {
    let text = match Option::<String>::deserialize(from)? {
        Some(text) if text != "never" => text,
        _ => return Ok(Some(None)),
    };
    let time = text.parse().map_err(|_| serde::de::Error::custom("expected an RFC 3339 time, `never` or null"))?;
    Ok(Some(Some(time)))
}

/// Reads a list in which a string stands for an object.
pub(crate) fn names_or_objects<'de, D, T>(from: D) -> Result<Vec<T>, D::Error>
where
    D: serde::Deserializer<'de>,
    T: From<String> + serde::de::DeserializeOwned,
{
    let entries: Vec<serde_json::Value> = or_default(from)?;
    entries.into_iter().map(name_or_object).collect()
}

/// Reads an optional object, for which a string can stand.
pub(crate) fn optional_name_or_object<'de, D, T>(from: D) -> Result<Option<T>, D::Error>
where
    D: serde::Deserializer<'de>,
    T: From<String> + serde::de::DeserializeOwned,
{
    Option::deserialize(from)?.map(name_or_object).transpose()
}

/// Reads an object, for which a string can stand.
pub fn name_or_object<T, E>(value: serde_json::Value) -> Result<T, E>
where
    T: From<String> + serde::de::DeserializeOwned,
    E: serde::de::Error,
{
    match value {
        serde_json::Value::String(name) => Ok(name.into()),
        object @ serde_json::Value::Object(_) => serde_json::from_value(object).map_err(E::custom),
        _ => Err(E::custom("expected a string or an object")),
    }
}

/// The name that an enum's variant has in JSON.
pub fn wire_name(value: &impl Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(serde_json::Value::String(name)) => name,
        _ => String::new(),
    }
}
