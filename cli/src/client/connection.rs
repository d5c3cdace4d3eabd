//! Where the supervisor is and which key to use: from flags, the environment, or what `mayfly login` saved.

use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use serde::{Deserialize, Serialize};

pub const DEFAULT_URL: &str = "http://127.0.0.1:7878";

#[derive(Args, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The supervisor [default: http://127.0.0.1:7878]
    #[arg(long, global = true, env = "MAYFLY_URL")]
    pub url: Option<String>,
    /// Prefer the variable: other users can read a command line
    #[arg(long, global = true, env = "MAYFLY_API_KEY", hide_env_values = true, value_name = "KEY")]
    pub api_key: Option<String>,
    /// The certificate authority to trust, in PEM
    #[arg(long, global = true, env = "MAYFLY_CA_FILE", value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
    /// Trust the certificate with this SHA-256, as an appliance's console shows it
    #[arg(long, global = true, env = "MAYFLY_FINGERPRINT", value_name = "SHA256")]
    pub fingerprint: Option<String>,
    /// Have a fleet send the calls to this one of its hosts
    #[arg(long, global = true, value_name = "HOST")]
    #[serde(skip)]
    pub on_host: Option<String>,
}

pub fn saved_path() -> Option<PathBuf> {
    let configured = std::env::var_os("XDG_CONFIG_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    Some(configured.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("mayfly/login.toml"))
}

impl Connection {
    /// Gives the variables that pass this connection on to another run of this program.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, std::ffi::OsString)> {
        let Self { url, api_key, ca_file, fingerprint, .. } = self.clone();
        let texts = [("MAYFLY_URL", url), ("MAYFLY_API_KEY", api_key), ("MAYFLY_FINGERPRINT", fingerprint)];
        let texts = texts.into_iter().filter_map(|(name, value)| Some((name, value?.into())));
        texts.chain(ca_file.map(|path| ("MAYFLY_CA_FILE", path.into())))
    }

    /// Fills the gaps from the saved login. Its key goes to no other URL than its own.
    pub fn or_saved(self) -> Result<Self> {
        let Some(path) = saved_path() else { return Ok(self) };
        let saved: Self = match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(self),
            // The parser's own message would quote the key.
            text => toml::from_str(&text?).ok().with_context(|| format!("{path:?} is damaged: run `mayfly login`"))?,
        };
        let bare = |url: &Option<String>| url.as_deref().map(|url| url.trim_end_matches('/').to_owned());
        if self.url.is_some() && bare(&self.url) != bare(&saved.url) {
            return Ok(self);
        }
        let trust = if self.ca_file.is_some() || self.fingerprint.is_some() { self.clone() } else { saved.clone() };
        Ok(Self { url: saved.url, api_key: self.api_key.or(saved.api_key), on_host: self.on_host, ..trust })
    }

    pub fn save(&self) -> Result<PathBuf> {
        let path = saved_path().context("there is no home directory to save the login in")?;
        let save = || {
            let directory = path.parent().unwrap_or(&path);
            std::fs::create_dir_all(directory)?;
            // Such a file is private from the start.
            let mut file = tempfile::NamedTempFile::new_in(directory)?;
            file.write_all(toml::to_string(self)?.as_bytes())?;
            anyhow::Ok(file.persist(&path)?)
        };
        save().with_context(|| format!("cannot write {path:?}"))?;
        Ok(path)
    }
}
