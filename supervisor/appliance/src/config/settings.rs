//! The configuration in force.

use std::path::Path;

use anyhow::{Result, ensure};
use mayfly_types::appliance::DataPlace;
use mayfly_types::config::VmmChoice;
use mayfly_types::host_config::HostConfig;

use crate::config::network;
use crate::disk::data;
use crate::system::{files, state};

const CURRENT: &str = "config.toml";
const FIRECRACKER: &str = "/usr/bin/firecracker";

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
