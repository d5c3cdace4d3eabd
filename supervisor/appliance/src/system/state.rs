//! What the appliance's units have found and done in this boot, for the console and the API.

use anyhow::Result;
use mayfly_types::appliance::{DataPlace, Installed, TemplatePack};
use serde::{Deserialize, Serialize};

use crate::system::files;

const FILE: &str = "state.json";

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// What it is busy with, if anything.
    pub doing: Option<String>,
    /// Setup has given up, so there will be no supervisor.
    pub failed: bool,
    pub problems: Vec<String>,
    pub wants_recovery_key: bool,
    pub is_installed: bool,
    pub data: DataPlace,
    pub data_disk: Option<String>,
    pub configuration: Option<String>,
    pub tls_fingerprint: Option<String>,
    /// A copy of what the ESP says, which is not kept mounted.
    pub installed: Vec<Installed>,
    /// The packs that are mounted.
    pub packs: Vec<TemplatePack>,
    /// A pack that came with this version cannot be used, so the version must not pass its trial.
    pub lacks_own_pack: bool,
    /// After a netboot, whether all that the server has is in memory.
    pub has_netboot_extras: bool,
}

pub fn read() -> Result<State> {
    Ok(files::read(files::in_run(FILE))?.map(|text| serde_json::from_str(&text)).transpose()?.unwrap_or_default())
}

pub fn change(change: impl FnOnce(&mut State)) -> Result<()> {
    let _alone = files::lock("state")?;
    let mut state = read()?;
    change(&mut state);
    files::write(files::in_run(FILE), &serde_json::to_string(&state)?)
}

pub fn doing(what: &str) -> Result<()> {
    eprintln!("{what}");
    change(|state| state.doing = Some(what.into()))
}

pub fn done() -> Result<()> {
    change(|state| state.doing = None)
}

/// Something that the operator must see, and that the appliance goes on in spite of.
pub fn problem(error: anyhow::Error) -> Result<()> {
    eprintln!("<3>{error:#}");
    change(|state| state.problems.push(format!("{error:#}")))
}
