//! The configuration in force.

use std::path::Path;

use anyhow::{Result, ensure};
use mayfly_types::appliance::DataPlace;
use mayfly_types::config::{Config, VmmChoice};
use mayfly_types::host_config::HostConfig;
use mayfly_types::{ByteCount, Mib};

use crate::config::network;
use crate::disk::data;
use crate::system::{files, memory, state};

const CURRENT: &str = "config.toml";
const FIRECRACKER: &str = "/usr/bin/firecracker";

/// On a machine with less memory than this, the supervisor's default reserves would leave no room for a sandbox.
const SMALL_MACHINE: ByteCount = ByteCount(3 << 30);
const SMALL_MEMORY_RESERVE: Mib = Mib(256);
const SMALL_DISK_RESERVE: Mib = Mib(128);

#[derive(Clone, Default)]
pub struct Settings {
    pub config: HostConfig,
    pub text: String,
    pub source: Option<String>,
}

impl Settings {
    pub fn parse(text: &str, source: &str) -> Result<Self> {
        Ok(Self { config: HostConfig::parse(text.as_bytes())?, text: text.into(), source: Some(source.into()) })
    }

    /// What only the machine itself can check. `data` is `None` if the data partition is yet to be made.
    pub fn check_here(&self, data: Option<DataPlace>) -> Result<()> {
        network::require_ports(&self.config)?;
        ensure!(
            self.config.supervisor_settings()?.vmm != VmmChoice::Firecracker || Path::new(FIRECRACKER).exists(),
            "`supervisor.vmm` is `firecracker`, and this image was built without `--firecracker`"
        );
        if self.config.data.encrypt {
            ensure!(
                data != Some(DataPlace::Disk),
                "`data.encrypt` is set, and the data partition is not encrypted: use `mayfly host reset --config`"
            );
            ensure!(data.is_some() || data::has_tpm(), "`data.encrypt` is set, and this machine has no TPM 2.0");
        }
        Ok(())
    }

    /// Gives the supervisor's settings, with smaller reserves on a small machine unless the configuration sets them.
    pub fn supervisor(&self) -> Result<Config> {
        let mut settings = self.config.supervisor_settings()?;
        if memory::measure()?.total.0 >= SMALL_MACHINE.0 {
            return Ok(settings);
        }
        let is_set = |name: &str| self.config.supervisor.keys().any(|key| key.replace('-', "_") == name);
        if !is_set("reserve_memory_mb") {
            settings.reserve_memory_mb = SMALL_MEMORY_RESERVE;
        }
        if !is_set("reserve_disk_mb") && state::read()?.data == DataPlace::Memory {
            settings.reserve_disk_mb = SMALL_DISK_RESERVE;
        }
        Ok(settings)
    }

    /// Writes these settings where the other units read them.
    pub fn make_current(&self) -> Result<()> {
        files::write(files::in_run(CURRENT), &self.text)?;
        state::change(|state| state.configuration = self.source.clone())
    }

    pub fn current() -> Result<Self> {
        let text = files::read(files::in_run(CURRENT))?.unwrap_or_default();
        Ok(Self { config: HostConfig::parse(text.as_bytes())?, text, source: state::read()?.configuration })
    }
}
