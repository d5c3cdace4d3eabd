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
/// Of each of snapshots, volumes and versions of templates.
pub const KEPT_PER_ORG: usize = 10_000;
pub const FORKS: RangeInclusive<u64> = 1..=256;
/// Any duration: up to a year.
pub const SECONDS: RangeInclusive<u64> = 1..=31_536_000;
pub const NAME_BYTES: usize = 128;
pub const PATH_BYTES: usize = 4095;
pub const METADATA_ENTRIES: usize = 64;
pub const METADATA_VALUE_BYTES: usize = 4096;
pub const ENV_ENTRIES: usize = 1024;
/// The kernel's limit on one argument or variable.
pub const ARGUMENT_BYTES: usize = 128 * 1024 - 1;
/// For an environment, and for an argument list.
pub const ARGUMENTS_BYTES: usize = 256 * 1024;
pub const ARGUMENTS: usize = 16_384;
/// Of each stream, in the reply to an exec that is not streamed.
pub const EXEC_OUTPUT_BYTES: usize = 8 << 20;
pub const CONSOLE_BYTES: usize = 256 * 1024;
pub const DIRECTORY_ENTRIES: usize = 100_000;
/// Of a listing, as JSON.
pub const LISTING_BYTES: usize = 16 << 20;
/// Given as `stdin` and not yet read by a sandbox's commands.
pub const PENDING_STDIN_BYTES: usize = 16 << 20;
pub const CALLS_PER_SANDBOX: u32 = 256;
pub const TUNNELS_PER_SANDBOX: usize = 128;
pub const ALLOW_ENTRIES: usize = 256;
pub const RESOURCES_PER_SANDBOX: usize = 256;
/// Of one organization, past which it can register no more.
pub const FAILING_RESOURCES: usize = 4096;
pub const RESOURCE_NAME_BYTES: usize = 512;
/// Also for a header's value.
pub const URL_BYTES: usize = 8192;
pub const HEADERS: usize = 32;
pub const CALL_BODY_BYTES: usize = 64 * 1024;
pub const KEYS_PER_SANDBOX: usize = 256;
pub const KEYS_PER_ORG: usize = 10_000;
pub const IDEMPOTENCY_KEY_BYTES: usize = 255;
/// With `@` and a digest, it is within `NAME_BYTES`.
pub const TEMPLATE_NAME_BYTES: usize = 56;
/// A Dockerfile, a devcontainer.json or a feature's description.
pub const DEFINITION_BYTES: usize = 1 << 20;
pub const CONTEXT_FILES: usize = 200_000;
/// Of a build's upload, of a checkout, and of a template's root.
pub const BUILD_BYTES: u64 = 32 << 30;
pub const BUILD_SECONDS: RangeInclusive<u64> = 1..=21_600;
/// That are queued or running.
pub const BUILDS_PER_ORG: usize = 64;
pub const BUILD_LOG_BYTES: usize = 2 << 20;
pub const REPOSITORIES_PER_ORG: usize = 1000;
pub const WEBHOOK_BYTES: usize = 25 << 20;
/// With a tool's name, it must fit in the 64 that models allow.
pub const CONNECTION_NAME_BYTES: usize = 32;
pub const CONNECTIONS_PER_RUN: usize = 32;
/// Of each of connections, workflows and schedules; and of the host's models.
pub const DEFINITIONS_PER_ORG: usize = 1000;
pub const DESCRIPTION_BYTES: usize = 8192;
/// A run's prompt, its input, and each schema.
pub const PROMPT_BYTES: usize = 1 << 20;
/// Any sum of money: a billion units.
pub const MICROS: RangeInclusive<u64> = 0..=1_000_000_000_000_000;
pub const RUN_SECONDS: RangeInclusive<u64> = 1..=86_400;
pub const RUN_STEPS: RangeInclusive<u64> = 1..=1000;
/// That are queued or running.
pub const RUNS_PER_ORG: usize = 256;
pub const WEB_REQUESTS: RangeInclusive<u64> = 1..=10_000;
pub const FILE_BYTES: usize = 32 << 20;
/// Going in, and coming out.
pub const FILES_PER_RUN: usize = 256;
pub const FILE_BYTES_PER_RUN: usize = 128 << 20;
pub const FILES_PER_ORG: usize = 100_000;
pub const FILE_BYTES_PER_ORG: usize = 4 << 30;
pub const USAGE_ROWS: usize = 200_000;
pub const PAGE: RangeInclusive<u64> = 1..=10_000;

pub fn within(field: &str, value: u64, range: RangeInclusive<u64>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(format!("`{field}` is {value}; it must be from {} to {}", range.start(), range.end())))
}

pub fn seconds(field: &str, value: Option<u64>) -> Result<()> {
    value.map_or(Ok(()), |value| within(field, value, SECONDS))
}

pub fn page(limit: Option<u64>) -> Result<usize> {
    limit.map_or(Ok(usize::MAX), |limit| within("limit", limit, PAGE).map(|()| limit as usize))
}

pub fn at_most(field: &str, count: usize, limit: usize, unit: &str) -> Result<()> {
    if count <= limit {
        return Ok(());
    }
    Err(Error::invalid(format!("`{field}` has {count} {unit}; the limit is {limit}")))
}

/// Text that a C program can take. The error never repeats it, since it may be a secret.
pub fn text(field: &str, value: &str, limit: usize) -> Result<()> {
    at_most(field, value.len(), limit, "bytes")?;
    if value.contains('\0') {
        return Err(Error::invalid(format!("`{field}` contains a NUL character")));
    }
    Ok(())
}

pub fn filled(field: &str, value: &str, limit: usize) -> Result<()> {
    if value.is_empty() {
        return Err(Error::invalid(format!("`{field}` is empty")));
    }
    text(field, value, limit)
}

pub fn owner(value: Option<&str>) -> Result<()> {
    value.map_or(Ok(()), |value| filled("owner", value, NAME_BYTES))
}

pub fn path(value: &str) -> Result<()> {
    filled("path", value, PATH_BYTES)?;
    if !value.starts_with('/') {
        return Err(Error::invalid(format!("`path` must be absolute, and {value:?} is not")));
    }
    Ok(())
}

pub fn env(field: &str, env: &BTreeMap<String, String>) -> Result<()> {
    at_most(field, env.len(), ENV_ENTRIES, "variables")?;
    for (name, value) in env {
        filled(&format!("a name in {field}"), name, 1024)?;
        if name.contains('=') {
            return Err(Error::invalid(format!("a name in `{field}` contains `=`")));
        }
        text(&format!("{field}.{name}"), value, ARGUMENT_BYTES - name.len() - 1)?;
    }
    at_most(field, env.iter().map(|(name, value)| name.len() + value.len()).sum(), ARGUMENTS_BYTES, "bytes")
}

pub fn metadata(metadata: &BTreeMap<String, String>) -> Result<()> {
    at_most("metadata", metadata.len(), METADATA_ENTRIES, "entries")?;
    metadata.iter().try_for_each(|(key, value)| {
        filled("a key in metadata", key, NAME_BYTES)?;
        text(&format!("metadata.{key}"), value, METADATA_VALUE_BYTES)
    })
}
