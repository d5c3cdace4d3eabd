//! The configuration in force, and its copy on the data partition.

use anyhow::{Context, Result, ensure};
use mayfly_types::appliance::DataPlace;
use mayfly_types::host_config::HostConfig;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{data, files, network, state};

const STORED: &str = "config.json";
const CURRENT: &str = "config.toml";

#[derive(Clone, Default)]
pub struct Settings {
    pub config: HostConfig,
    pub text: String,
    pub source: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    format: u32,
    /// Texts with their sources, newest first. After a rollback, the newest may have keys that this version lacks.
    versions: Vec<(String, Option<String>)>,
    /// The digest of the last offer that was taken. The same again is no news, so a change made through the API stays.
    offered: Option<String>,
}

fn stored() -> Result<Stored> {
    let text = files::read(data::kept(STORED))?;
    text.map_or(Ok(Stored::default()), |text| {
        serde_json::from_str(&text).context("the stored configuration is damaged")
    })
}

impl Settings {
    pub fn parse(text: &str, source: &str) -> Result<Self> {
        Ok(Self { config: HostConfig::parse(text.as_bytes())?, text: text.into(), source: Some(source.into()) })
    }

    /// What only the machine itself can check. `data` is `None` if the data partition is yet to be made.
    pub fn check_here(&self, data: Option<DataPlace>) -> Result<()> {
        network::require_ports(&self.config)?;
        if self.config.data.encrypt {
            ensure!(
                data != Some(DataPlace::Disk),
                "`data.encrypt` is set, and the data partition is not encrypted: use `mayfly host reset --config`"
            );
            ensure!(data.is_some() || data::has_tpm(), "`data.encrypt` is set, and this machine has no TPM 2.0");
        }
        Ok(())
    }

    pub fn stored() -> Result<Option<Self>> {
        for (text, source) in stored()?.versions {
            match HostConfig::parse(text.as_bytes()) {
                Ok(config) => return Ok(Some(Self { config, text, source })),
                Err(error) => {
                    state::problem(anyhow::anyhow!("this version cannot use the latest configuration: {error}"))?
                }
            }
        }
        Ok(None)
    }

    fn digest(&self) -> Option<String> {
        Some(hex::encode(Sha256::digest(&self.text)))
    }

    pub fn was_offered_before(&self) -> Result<bool> {
        Ok(stored()?.offered == self.digest())
    }

    pub fn store(&self, is_offer: bool) -> Result<()> {
        let Stored { mut versions, offered, .. } = stored()?;
        versions.retain(|(text, _)| *text != self.text);
        versions.insert(0, (self.text.clone(), self.source.clone()));
        versions.truncate(4);
        let offered = if is_offer { self.digest() } else { offered };
        files::write(data::kept(STORED), &serde_json::to_string(&Stored { format: 1, versions, offered })?)
    }

    /// For the other units to read.
    pub fn make_current(&self) -> Result<()> {
        files::write(files::in_run(CURRENT), &self.text)?;
        state::change(|state| state.configuration = self.source.clone())
    }

    pub fn current() -> Result<Self> {
        let text = files::read(files::in_run(CURRENT))?.unwrap_or_default();
        Ok(Self { config: HostConfig::parse(text.as_bytes())?, text, source: state::read()?.configuration })
    }
}
