//! `mayfly backup`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::client::Client;
use crate::transfer::archives::download;

#[derive(Args)]
pub struct Backup {
    /// Where to write it, or `-`
    file: PathBuf,
    /// Write the master key instead. A restore needs it; keep it apart from the backups
    #[arg(long)]
    key: bool,
}

impl Backup {
    pub async fn run(self, client: &Client) -> Result<()> {
        download(client.get(if self.key { &["backup", "key"] } else { &["backup"] }), &self.file).await
    }
}
