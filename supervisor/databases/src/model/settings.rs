//! What a user chooses about a database, and how a request changes it.

use mayfly_types::{ChangeDatabase, Code, CreateDatabase, Error, Mib, POSTGRESQL_TEMPLATE, Result, Shape, limits};
use serde::{Deserialize, Serialize};

const DAY_SECONDS: u64 = 24 * 3600;
const DEFAULT_STORAGE: Mib = Mib(8192);
/// The supervisor's own connections come on top of the clients'.
const SPARE_CONNECTIONS: usize = 20;

/// Part of the column `databases.record`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub label: Option<String>,
    pub cpu: u64,
    pub memory_mb: Mib,
    pub storage_mb: Mib,
    pub always_on: bool,
    pub idle_seconds: u64,
    pub backup_every_seconds: Option<u64>,
    pub keep_backups_seconds: u64,
}

impl Default for Settings {
    fn default() -> Self {
        let Shape { cpu, memory_mb, .. } = Shape::of_built_in(POSTGRESQL_TEMPLATE);
        Self {
            label: None,
            cpu,
            memory_mb,
            storage_mb: DEFAULT_STORAGE,
            always_on: false,
            idle_seconds: 300,
            backup_every_seconds: Some(DAY_SECONDS),
            keep_backups_seconds: 7 * DAY_SECONDS,
        }
    }
}

fn memory_of(request: &CreateDatabase) -> Result<Option<Mib>> {
    let of_size = match request.size.as_deref() {
        None => return Ok(request.memory_mb),
        Some("1g") => Mib(1024),
        Some("4g") => Mib(4096),
        Some("16g") => Mib(16_384),
        Some(other) => return Err(Error::invalid(format!("`size` is \"{other:.20}\"; it must be 1g, 4g or 16g"))),
    };
    if request.memory_mb.is_some_and(|memory| memory != of_size) {
        return Err(Error::invalid("`size` and `memory_mb` disagree"));
    }
    Ok(Some(of_size))
}

impl Settings {
    /// Gives the settings of a new database. One that is a copy has the sizes of `original` by default.
    pub fn of_new(request: &CreateDatabase, original: Option<&Self>) -> Result<Self> {
        let change = ChangeDatabase {
            label: request.label.clone(),
            cpu: request.cpu,
            memory_mb: memory_of(request)?,
            storage_mb: request.storage_mb,
            always_on: request.always_on,
            idle_seconds: request.idle_seconds,
            backup_every_seconds: request.backup_every_seconds,
            keep_backups_seconds: request.keep_backups_seconds,
            ..ChangeDatabase::default()
        };
        let start = match original {
            Some(&Self { cpu, memory_mb, storage_mb, .. }) => Self { cpu, memory_mb, storage_mb, ..Self::default() },
            None => Self { storage_mb: request.storage_mb.unwrap_or(DEFAULT_STORAGE), ..Self::default() },
        };
        start.changed(&change)
    }

    pub fn changed(&self, change: &ChangeDatabase) -> Result<Self> {
        let changed = Self {
            label: change.label.clone().or(self.label.clone()),
            cpu: change.cpu.unwrap_or(self.cpu),
            memory_mb: change.memory_mb.unwrap_or(self.memory_mb),
            storage_mb: change.storage_mb.unwrap_or(self.storage_mb),
            always_on: change.always_on.unwrap_or(self.always_on),
            idle_seconds: change.idle_seconds.unwrap_or(self.idle_seconds),
            backup_every_seconds: change.backup_every_seconds.unwrap_or(self.backup_every_seconds),
            keep_backups_seconds: change.keep_backups_seconds.unwrap_or(self.keep_backups_seconds),
        };
        changed.check_sizes().map_err(|error| Code::ImpossibleSize.with(error))?;
        if changed.storage_mb < self.storage_mb {
            let sizes = format!("`storage_mb` is {}, and must be at least {}", changed.storage_mb.0, self.storage_mb.0);
            return Err(Code::ImpossibleSize.with(format!("{sizes}: a volume cannot shrink")));
        }
        limits::text("label", changed.label.as_deref().unwrap_or_default(), limits::METADATA_VALUE_BYTES)?;
        limits::seconds("idle_seconds", Some(changed.idle_seconds))?;
        limits::seconds("backup_every_seconds", changed.backup_every_seconds)?;
        limits::seconds("keep_backups_seconds", Some(changed.keep_backups_seconds))?;
        Ok(changed)
    }

    fn check_sizes(&self) -> Result<()> {
        limits::within("cpu", self.cpu, limits::CPU)?;
        limits::within("memory_mb", self.memory_mb.0, limits::DATABASE_MEMORY_MB)?;
        limits::within("storage_mb", self.storage_mb.0, limits::DATABASE_STORAGE_MB)
    }

    pub fn shape(&self) -> Shape {
        Shape { cpu: self.cpu, memory_mb: self.memory_mb, ..Shape::of_built_in(POSTGRESQL_TEMPLATE) }
    }

    pub fn needs_restart_for(&self, new: &Self) -> bool {
        self.shape() != new.shape() || self.storage_mb != new.storage_mb
    }

    /// Gives the options of `postgres` that depend on the sizes.
    pub fn server_options(&self) -> Vec<String> {
        let log_mb = (self.storage_mb.0 / 8).clamp(32, 4096);
        vec![
            format!("--shared-buffers={}MB", self.memory_mb.0 / 4),
            format!("--effective-cache-size={}MB", self.memory_mb.0 * 3 / 4),
            format!("--max-wal-size={log_mb}MB"),
            "--min-wal-size=32MB".into(),
            format!("--max-connections={}", limits::CONNECTIONS_PER_DATABASE + SPARE_CONNECTIONS),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_has_its_originals_sizes_and_no_less_storage() {
        let original = Settings { memory_mb: Mib(4096), storage_mb: Mib(512), always_on: true, ..Settings::default() };
        let copy = Settings::of_new(&CreateDatabase::default(), Some(&original)).unwrap();
        assert_eq!(copy, Settings { always_on: false, ..original.clone() });

        let smaller = CreateDatabase { storage_mb: Some(Mib(256)), ..CreateDatabase::default() };
        assert_eq!(Settings::of_new(&smaller, Some(&original)).unwrap_err().code, Code::ImpossibleSize);
        assert_eq!(Settings::of_new(&smaller, None).unwrap().storage_mb, Mib(256));
    }

    #[test]
    fn a_size_is_one_of_three_and_agrees_with_the_memory() {
        let sized = |size: &str, memory_mb| CreateDatabase { size: Some(size.into()), memory_mb, ..Default::default() };
        assert_eq!(Settings::of_new(&sized("4g", None), None).unwrap().memory_mb, Mib(4096));
        assert!(Settings::of_new(&sized("2g", None), None).unwrap_err().error.contains("1g, 4g or 16g"));
        assert!(Settings::of_new(&sized("4g", Some(Mib(512))), None).unwrap_err().error.contains("disagree"));
    }
}
