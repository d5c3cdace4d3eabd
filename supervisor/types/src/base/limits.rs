//! The limit on every input, and the checks that name it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::base::error::{Error, Result};

pub const JSON_BODY_BYTES: usize = 4 << 20;
pub const CPU: RangeInclusive<u64> = 1..=64;
pub const MEMORY_MB: RangeInclusive<u64> = 128..=262_144;
pub const DISK_MB: RangeInclusive<u64> = 64..=1_048_576;
pub const VOLUME_MB: RangeInclusive<u64> = 1..=1_048_576;
pub const VOLUMES_PER_SANDBOX: usize = 8;
/// How many snapshots, how many volumes and how many template versions an organization may keep.
pub const KEPT_PER_ORG: usize = 10_000;
pub const DATABASES_PER_ORG: usize = 1000;
pub const DATABASE_MEMORY_MB: RangeInclusive<u64> = 256..=262_144;
pub const DATABASE_STORAGE_MB: RangeInclusive<u64> = 256..=1_048_576;
pub const CONNECTIONS_PER_DATABASE: usize = 100;
pub const SANDBOXES_PER_DATABASE: usize = 1000;
/// The size of a script or a dump that seeds a database.
pub const SEED_BYTES: u64 = 64 << 30;
pub const FORKS: RangeInclusive<u64> = 1..=256;
/// The range of any duration, which is up to a year.
pub const SECONDS: RangeInclusive<u64> = 1..=31_536_000;
pub const NAME_BYTES: usize = 128;
pub const PATH_BYTES: usize = 4095;
pub const METADATA_ENTRIES: usize = 64;
pub const HOST_LABELS: usize = 32;
pub const METADATA_VALUE_BYTES: usize = 4096;
pub const ENV_ENTRIES: usize = 1024;
/// The kernel's limit on one argument or variable.
pub const ARGUMENT_BYTES: usize = 128 * 1024 - 1;
/// The total size of an environment, and that of an argument list.
pub const ARGUMENTS_BYTES: usize = 256 * 1024;
pub const ARGUMENTS: usize = 16_384;
/// How much of each output stream is in the reply to an exec that is not streamed.
pub const EXEC_OUTPUT_BYTES: usize = 8 << 20;
pub const CONSOLE_BYTES: usize = 256 * 1024;
pub const DIRECTORY_ENTRIES: usize = 100_000;
/// The size of a directory listing, as JSON.
pub const LISTING_BYTES: usize = 16 << 20;
/// How much `stdin` may be waiting for a sandbox's commands to read it.
pub const PENDING_STDIN_BYTES: usize = 16 << 20;
pub const CALLS_PER_SANDBOX: u32 = 256;
pub const TUNNELS_PER_SANDBOX: usize = 128;
/// How many more connections to a sandbox may wait for one of those to close.
pub const WAITING_TUNNELS_PER_SANDBOX: usize = 1024;
/// How many of an organization's clients may follow its events at once.
pub const FOLLOWERS_PER_ORG: usize = 1024;
/// How many of an organization's reports may be under way or waiting.
pub const REPORTS_PER_ORG: usize = 64;
/// How many of an organization's callbacks are sent at once.
pub const CALLBACKS_PER_ORG: usize = 16;
pub const ALLOW_ENTRIES: usize = 256;
pub const RESOURCES_PER_SANDBOX: usize = 256;
/// An organization with this many outside resources that fail to be released can register no more.
pub const FAILING_RESOURCES: usize = 4096;
pub const RESOURCE_NAME_BYTES: usize = 512;
/// The length of a URL, and that of a header's value.
pub const URL_BYTES: usize = 8192;
pub const HEADERS: usize = 32;
pub const CALL_BODY_BYTES: usize = 64 * 1024;
pub const KEYS_PER_SANDBOX: usize = 256;
pub const KEYS_PER_ORG: usize = 10_000;
/// The jobs of one trust rule are one person, and each has a key.
pub const KEYS_PER_PERSON: usize = 1000;
pub const PEOPLE_PER_ORG: usize = 10_000;
pub const SHARES_PER_THING: usize = 200;
/// With a port before it, a name of this length still fits in one label of a host name.
pub const SANDBOX_NAME_BYTES: usize = 40;
/// How many revoked and expired keys an organization's list keeps.
pub const DEAD_KEYS_PER_ORG: usize = 10_000;
/// How long the key from a sign-in may last, which is up to 30 days.
pub const SIGN_IN_KEY_SECONDS: RangeInclusive<u64> = 60..=2_592_000;
/// How long a CI job's key may last, which is up to a day.
pub const JOB_KEY_SECONDS: RangeInclusive<u64> = 60..=86_400;
/// How many valid keys a person has from each of the console, the CLI, previews and MCP.
pub const SIGN_INS_PER_DOOR: usize = 16;
pub const GROUP_MAPPINGS: usize = 1000;
pub const SCOPES: usize = 32;
pub const CLAIMS_PER_RULE: usize = 32;
/// The length of a group, a subject or another claim's value, and that of a client's id or secret.
pub const CLAIM_BYTES: usize = 1024;
pub const IDENTITY_TOKEN_BYTES: usize = 64 * 1024;
pub const ISSUER_URL_BYTES: usize = 2048;
pub const ISSUER_REPLY_BYTES: usize = 1 << 20;
pub const KEYS_PER_ISSUER: usize = 100;
pub const IDEMPOTENCY_KEY_BYTES: usize = 255;
/// A name of this length, with `@` and a digest, still fits in `NAME_BYTES`.
pub const TEMPLATE_NAME_BYTES: usize = 56;
/// A tag of this length, after a name and a colon, still fits in `NAME_BYTES`.
pub const TAG_BYTES: usize = 64;
pub const TAGS_PER_VERSION: usize = 100;
/// The size of a Dockerfile, a devcontainer.json or a feature's description.
pub const DEFINITION_BYTES: usize = 1 << 20;
pub const CONTEXT_FILES: usize = 200_000;
/// The size of a build's upload, of a checkout, and of a template's root.
pub const BUILD_BYTES: u64 = 32 << 30;
pub const BUILD_SECONDS: RangeInclusive<u64> = 1..=21_600;
/// How many of an organization's builds may be queued or running.
pub const BUILDS_PER_ORG: usize = 64;
pub const BUILD_LOG_BYTES: usize = 2 << 20;
pub const REPOSITORIES_PER_ORG: usize = 1000;
pub const WEBHOOK_BYTES: usize = 25 << 20;
/// How much of all webhooks together may be held before their signatures have been checked.
pub const UNCHECKED_WEBHOOK_BYTES: u64 = 128 << 20;
/// A connection's name and a tool's name must together fit in the 64 bytes that models allow.
pub const CONNECTION_NAME_BYTES: usize = 32;
pub const CONNECTIONS_PER_RUN: usize = 32;
/// How many connections, workflows or schedules an organization may have, and how many models the host may.
pub const DEFINITIONS_PER_ORG: usize = 1000;
pub const DESCRIPTION_BYTES: usize = 8192;
/// The size of a run's prompt, of its input, and of each schema.
pub const PROMPT_BYTES: usize = 1 << 20;
/// The range of any sum of money, which is up to a billion units.
pub const MICROS: RangeInclusive<u64> = 0..=1_000_000_000_000_000;
pub const RUN_SECONDS: RangeInclusive<u64> = 1..=86_400;
pub const RUN_STEPS: RangeInclusive<u64> = 1..=1000;
/// How many of an organization's runs may be queued or running.
pub const RUNS_PER_ORG: usize = 256;
pub const WEB_REQUESTS: RangeInclusive<u64> = 1..=10_000;
pub const FILE_BYTES: usize = 32 << 20;
/// How many files a run may be given, and how many it may make.
pub const FILES_PER_RUN: usize = 256;
pub const FILE_BYTES_PER_RUN: usize = 128 << 20;
pub const FILES_PER_ORG: usize = 100_000;
pub const FILE_BYTES_PER_ORG: usize = 4 << 30;
pub const USAGE_ROWS: usize = 200_000;
pub const USAGE_PERIODS: usize = 400;
pub const PAGE: RangeInclusive<u64> = 1..=10_000;

pub fn within(field: &str, value: u64, range: RangeInclusive<u64>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(format!("`{field}` is {value}; it must be from {} to {}", range.start(), range.end())))
}

pub fn seconds(field: &str, value: Option<u64>) -> Result<()> {
    within_if_given(field, value, SECONDS)
}

pub(crate) fn within_if_given(field: &str, value: Option<u64>, range: RangeInclusive<u64>) -> Result<()> {
    match value {
        Some(value) => within(field, value, range),
        None => Ok(()),
    }
}

/// Checks a list's `limit`, and returns the size of the page. Without a limit the list is complete.
pub fn page(limit: Option<u64>) -> Result<usize> {
    let Some(limit) = limit else { return Ok(usize::MAX) };
    within("limit", limit, PAGE)?;
    Ok(limit as usize)
}

pub fn host_labels(field: &str, labels: &BTreeMap<String, String>) -> Result<()> {
    at_most(field, labels.len(), HOST_LABELS, "entries")?;
    for (name, value) in labels {
        filled(field, name, NAME_BYTES)?;
        text(field, value, NAME_BYTES)?;
    }
    Ok(())
}

pub fn at_most(field: &str, count: usize, limit: usize, unit: &str) -> Result<()> {
    if count <= limit {
        return Ok(());
    }
    Err(Error::invalid(format!("`{field}` has {count} {unit}; the limit is {limit}")))
}

/// Checks that a C program can take `value`. The error never repeats the value, since it may be a secret.
pub fn text(field: &str, value: &str, limit: usize) -> Result<()> {
    at_most(field, value.len(), limit, "bytes")?;
    if value.contains('\0') {
        return Err(Error::invalid(format!("`{field}` contains a NUL character")));
    }
    Ok(())
}

/// Checks that `value` is not empty, and that it passes [`text`].
pub fn filled(field: &str, value: &str, limit: usize) -> Result<()> {
    if value.is_empty() {
        return Err(Error::invalid(format!("`{field}` is empty")));
    }
    text(field, value, limit)
}

pub(crate) fn filled_if_given(field: &str, value: Option<&str>, limit: usize) -> Result<()> {
    match value {
        Some(value) => filled(field, value, limit),
        None => Ok(()),
    }
}

pub fn owner(value: Option<&str>) -> Result<()> {
    filled_if_given("owner", value, NAME_BYTES)
}

/// Checks an absolute path in a guest.
pub fn path(value: &str) -> Result<()> {
    filled("path", value, PATH_BYTES)?;
    if !value.starts_with('/') {
        return Err(Error::invalid(format!("`path` must be absolute, and {value:?} is not")));
    }
    Ok(())
}

/// Checks a set of environment variables.
pub fn env(field: &str, env: &BTreeMap<String, String>) -> Result<()> {
    at_most(field, env.len(), ENV_ENTRIES, "variables")?;
    for (name, value) in env {
        filled(&format!("a name in {field}"), name, 1024)?;
        if name.contains('=') {
            return Err(Error::invalid(format!("a name in `{field}` contains `=`")));
        }
        text(&format!("{field}.{name}"), value, ARGUMENT_BYTES - name.len() - 1)?;
    }
    let total_bytes = env.iter().map(|(name, value)| name.len() + value.len()).sum();
    at_most(field, total_bytes, ARGUMENTS_BYTES, "bytes")
}

pub fn metadata(metadata: &BTreeMap<String, String>) -> Result<()> {
    at_most("metadata", metadata.len(), METADATA_ENTRIES, "entries")?;
    for (key, value) in metadata {
        filled("a key in metadata", key, NAME_BYTES)?;
        text(&format!("metadata.{key}"), value, METADATA_VALUE_BYTES)?;
    }
    Ok(())
}
