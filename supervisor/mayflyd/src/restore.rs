//! `mayflyd restore`: makes a data directory from a backup.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use mayfly_ledger::vault::Vault;
use mayfly_sandbox::Outside;

use crate::{credentials, data_dir};

#[derive(Args)]
pub struct Restore {
    /// From `mayfly backup`, or `-` for standard input
    backup: PathBuf,
    /// It must be empty or absent
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// From `mayfly backup --key`. It is copied into the data directory
    #[arg(long, value_name = "FILE")]
    master_key_file: PathBuf,
    /// Whether to destroy what sandboxes had registered outside, or leave it to a supervisor that still runs
    #[arg(long, value_parser = ["release", "abandon"])]
    outside_resources: Option<String>,
}

impl Restore {
    pub fn run(self) -> Result<()> {
        let Self { backup, data_dir: data, master_key_file, outside_resources } = self;
        let key = credentials::read_key(&master_key_file).with_context(|| format!("cannot use {master_key_file:?}"))?;
        let source: Box<dyn Read> = match backup.to_str() {
            Some("-") => Box::new(std::io::stdin()),
            _ => Box::new(File::open(&backup).with_context(|| format!("cannot read {backup:?}"))?),
        };
        let outside = match outside_resources.as_deref() {
            None => Outside::Unsaid,
            Some("release") => Outside::Release,
            Some(_) => Outside::Abandon,
        };

        fs::create_dir_all(&data).with_context(|| format!("cannot create {data:?}"))?;
        let _lock = data_dir::lock(&data).with_context(|| format!("cannot use {data:?}"))?;
        let vault = Vault::new(key);
        for name in fs::read_dir(&data)?.map(|entry| entry.map(|entry| entry.file_name())) {
            ensure!(name? == "lost+found", "{data:?} is not empty");
        }
        mayfly_sandbox::restore_backup(source, &data, &vault, outside).context("the backup is not restored")?;
        data_dir::write_durably(&data.join("master.key"), &vault.master_key())?;
        println!("Restored into {}. The keys that the backed-up supervisor took work here too.", data.display());
        Ok(())
    }
}
