//! `mayfly db`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use mayfly_types::{
    ChangeDatabase, CreateDatabase, CreateDatabaseBackup, Database, DatabaseBackup, DatabaseConnection,
    DatabaseDeletion, DatabaseLog, DatabaseReceipt, DatabaseStatus, Keep, Mib, wire_name,
};
use reqwest::Method;

use crate::args::size;
use crate::args::time::{Keeping, seconds};
use crate::client::Client;
use crate::transfer::archives;
use crate::ui::print::{self, Printer};
use crate::ui::terminal;

const POLL: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Settings {
    /// Free text
    #[arg(long)]
    label: Option<String>,
    /// Virtual processors [default: 1]
    #[arg(long, value_name = "COUNT")]
    cpu: Option<u64>,
    /// [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = size::mib)]
    memory: Option<Mib>,
    /// The size of its volume, which can only grow [default: 8G]
    #[arg(long, value_name = "SIZE", value_parser = size::mib)]
    storage: Option<Mib>,
    /// Hibernate it after this long with no connection [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = seconds, conflicts_with = "always_on")]
    idle: Option<u64>,
    /// Never hibernate it
    #[arg(long)]
    always_on: bool,
    /// Back it up this often [default: 1d]
    #[arg(long, value_name = "TIME", value_parser = seconds, conflicts_with = "no_backups")]
    backup_every: Option<u64>,
    /// Back it up only on request
    #[arg(long)]
    no_backups: bool,
    /// How long each backup is kept [default: 7d]
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    keep_backups: Option<u64>,
    #[command(flatten)]
    keeping: Keeping,
}

impl Settings {
    fn change(self) -> ChangeDatabase {
        let Keep { owner, expires_at } = self.keeping.into();
        ChangeDatabase {
            label: self.label,
            cpu: self.cpu,
            memory_mb: self.memory,
            storage_mb: self.storage,
            always_on: (self.always_on || self.idle.is_some()).then_some(self.always_on),
            idle_seconds: self.idle,
            backup_every_seconds: (self.no_backups || self.backup_every.is_some()).then_some(self.backup_every),
            keep_backups_seconds: self.keep_backups,
            owner,
            expires_at,
        }
    }

    fn request(self, name: Option<String>) -> CreateDatabase {
        let change = self.change();
        CreateDatabase {
            name,
            label: change.label,
            cpu: change.cpu,
            memory_mb: change.memory_mb,
            storage_mb: change.storage_mb,
            always_on: change.always_on,
            idle_seconds: change.idle_seconds,
            backup_every_seconds: change.backup_every_seconds,
            keep_backups_seconds: change.keep_backups_seconds,
            owner: change.owner,
            expires_at: change.expires_at,
            ..CreateDatabase::default()
        }
    }
}

#[derive(Subcommand)]
pub enum Databases {
    /// Create a database, and print its URL
    Create {
        name: Option<String>,
        /// An SQL script or an archive of pg_dump's to load, or `-`. If that fails, the database is deleted
        #[arg(long, value_name = "FILE")]
        seed: Option<PathBuf>,
        /// Restore this backup
        #[arg(long, value_name = "BACKUP")]
        from_backup: Option<String>,
        #[command(flatten)]
        settings: Settings,
    },
    /// Copy a database as it is now, and print the copy's URL
    Branch {
        database: String,
        name: Option<String>,
        #[command(flatten)]
        settings: Settings,
    },
    /// List databases
    Ls,
    /// Describe a database
    Inspect { database: String },
    /// Print a database's URL, which has its password in it
    Url { database: String },
    /// Change a database. A new size restarts it
    Set {
        database: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// Load an SQL script or an archive of pg_dump's, or `-`
    Seed { database: String, file: PathBuf },
    /// Give a database a new password, and print its URL
    ResetPassword { database: String },
    /// Wake a database ahead of its next connection
    Wake { database: String },
    /// Hibernate a database now, which ends its sessions
    Hibernate { database: String },
    /// Print the end of PostgreSQL's log
    Logs { database: String },
    /// Back a database up now, and print the backup's id
    Backup { database: String },
    /// List a database's backups
    Backups { database: String },
    /// Delete a backup
    RmBackup { database: String, backup: String },
    /// Delete databases with their backups
    Rm {
        #[arg(required = true)]
        databases: Vec<String>,
        /// On a terminal, do not ask
        #[arg(short, long)]
        yes: bool,
        /// Only say what would go
        #[arg(long)]
        dry_run: bool,
    },
}

impl Databases {
    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        match self {
            Self::Create { name, seed, from_backup, settings } => {
                let request = CreateDatabase { from_backup, ..settings.request(name) };
                out.show(&create(client, &request, seed.as_deref()).await?, url_of)
            }
            Self::Branch { database, name, settings } => {
                let call = client.post(&["databases", &database, "clone"]).json(&settings.request(name));
                let branch = print::with_spinner("Taking the branch", call.fetch()).await?;
                out.show(&until_started(client, branch).await?, url_of)
            }
            Self::Ls => out.show(&client.get(&["databases"]).fetch::<Vec<_>>().await?, |all| list(all)),
            Self::Inspect { database } => out.show(&client.get(&["databases", &database]).fetch().await?, describe),
            Self::Url { database } => {
                let found: DatabaseConnection = client.get(&["databases", &database, "connection"]).fetch().await?;
                out.show(&found, |found| found.connection_url.clone())
            }
            Self::Set { database, settings } => {
                let call = client.call(Method::PATCH, &["databases", &database]).json(&settings.change());
                out.show(&print::with_spinner("Changing the database", call.fetch()).await?, describe)
            }
            Self::Seed { database, file } => seed(client, &database, archives::open(&file).await?).await,
            Self::ResetPassword { database } => {
                out.show(&client.post(&["databases", &database, "reset-credentials"]).fetch().await?, url_of)
            }
            Self::Wake { database } => {
                let call = client.post(&["databases", &database, "wake"]);
                let woken = print::with_spinner("Waking the database", call.fetch()).await?;
                out.show(&until_started(client, woken).await?, status_of)
            }
            Self::Hibernate { database } => {
                let call = client.post(&["databases", &database, "hibernate"]);
                out.show(&print::with_spinner("Hibernating the database", call.fetch()).await?, status_of)
            }
            Self::Logs { database } => {
                let log: DatabaseLog = client.get(&["databases", &database, "logs"]).fetch().await?;
                out.show(&log, |log| log.text.lines().map(print::plain).collect::<Vec<_>>().join("\n"))
            }
            Self::Backup { database } => {
                let call = client.post(&["databases", &database, "backups"]).json(&CreateDatabaseBackup::default());
                let backup: DatabaseBackup = print::with_spinner("Taking the backup", call.fetch()).await?;
                out.show(&backup, |backup| backup.id.clone())
            }
            Self::Backups { database } => {
                let backups: Vec<_> = client.get(&["databases", &database, "backups"]).fetch().await?;
                out.show(&backups, |all| list_backups(all))
            }
            Self::RmBackup { database, backup } => {
                client.call(Method::DELETE, &["databases", &database, "backups", &backup]).send().await?;
                Ok(())
            }
            Self::Rm { databases, yes, dry_run } => {
                for database in &databases {
                    remove(client, out, database, yes, dry_run).await?;
                }
                Ok(())
            }
        }
    }
}

async fn create(client: &Client, request: &CreateDatabase, seed_file: Option<&Path>) -> Result<Database> {
    let seed_body = match seed_file {
        Some(file) => Some(archives::open(file).await?),
        None => None,
    };
    let call = client.post(&["databases"]).json(request);
    let database = print::with_spinner("Creating the database", call.fetch()).await?;
    let database = until_started(client, database).await?;
    if let Some(body) = seed_body
        && let Err(error) = seed(client, &database.id, body).await
    {
        if let Err(undeleted) = client.call(Method::DELETE, &["databases", &database.id]).send().await {
            print::error(&undeleted);
        }
        return Err(error);
    }
    Ok(database)
}

async fn seed(client: &Client, database: &str, body: reqwest::Body) -> Result<()> {
    client.post(&["databases", database, "seed"]).body(body).send().await?;
    Ok(())
}

async fn until_started(client: &Client, mut database: Database) -> Result<Database> {
    while matches!(database.status, DatabaseStatus::Provisioning | DatabaseStatus::Waking) {
        print::with_spinner("Starting PostgreSQL", tokio::time::sleep(POLL)).await;
        database = client.get(&["databases", &database.id]).fetch().await?;
    }
    if database.status != DatabaseStatus::Running && database.error.is_some() {
        bail!("database {} has not started: {}", database.id, database.error.unwrap_or_default());
    }
    Ok(database)
}

async fn remove(client: &Client, out: Printer, database: &str, yes: bool, dry_run: bool) -> Result<()> {
    let deletion: DatabaseDeletion = client.get(&["databases", database, "deletion"]).fetch().await?;
    if dry_run {
        return out.show(&deletion, |deletion| describe_deletion(database, deletion));
    }
    eprintln!("{}", describe_deletion(database, &deletion));
    if !yes && std::io::stdin().is_terminal() && !terminal::confirm("Delete it?")? {
        bail!("{database} was not deleted");
    }
    let call = client.call(Method::DELETE, &["databases", database]);
    let receipt: DatabaseReceipt = print::with_spinner("Deleting the database", call.fetch()).await?;
    out.show(&receipt, |receipt| {
        let rows =
            receipt.resources.iter().map(|part| [part.kind.clone(), part.name.clone(), wire_name(&part.outcome)]);
        print::table(["KIND", "NAME", "OUTCOME"], rows)
    })
}

fn url_of(database: &Database) -> String {
    database.connection_url.clone().unwrap_or_default()
}

fn status_of(database: &Database) -> String {
    wire_name(&database.status)
}

fn list(all: &[Database]) -> String {
    let row = |one: &Database| {
        [
            one.id.clone(),
            one.name.clone().or(one.label.clone()).unwrap_or_default(),
            status_of(one),
            one.connections.to_string(),
            one.held_bytes.to_string(),
            one.owner.clone(),
            one.expires_at.map_or("-".into(), print::time),
            one.cost_micros.to_string(),
        ]
    };
    print::table(["ID", "NAME", "STATUS", "CONNECTIONS", "HELD", "OWNER", "EXPIRES", "COST"], all.iter().map(row))
}

fn describe(one: &Database) -> String {
    let hibernates = format!("after {} with no connection", print::length(one.idle_seconds));
    let kept = print::length(one.keep_backups_seconds);
    let backups = match one.backup_every_seconds {
        Some(seconds) => format!("every {}, each kept for {kept}", print::length(seconds)),
        None => format!("on request, each kept for {kept}"),
    };
    let facts = [
        ("Id", Some(one.id.clone())),
        ("Name", one.name.clone()),
        ("Label", one.label.clone()),
        ("Status", Some(status_of(one))),
        ("Error", one.error.clone()),
        ("Connections", Some(one.connections.to_string())),
        ("Processors", Some(one.cpu.to_string())),
        ("Memory", Some(one.memory_mb.to_string())),
        ("Storage", Some(format!("{} of {}", one.held_bytes, one.storage_mb))),
        ("Hibernates", Some(if one.always_on { "never".into() } else { hibernates })),
        ("Backups", Some(backups)),
        ("Last backup failed", one.backup_error.clone()),
        ("Copy of", one.cloned_from.clone()),
        ("Ends with", one.sandbox_id.as_ref().map(ToString::to_string)),
        ("Owner", Some(one.owner.clone())),
        ("Expires", one.expires_at.map(print::time)),
        ("Cost", Some(one.cost_micros.to_string())),
    ];
    print::facts(facts.into_iter().filter_map(|(name, value)| Some((name, value?))))
}

fn list_backups(all: &[DatabaseBackup]) -> String {
    let row = |one: &DatabaseBackup| {
        let expires = one.expires_at.map_or("-".into(), print::time);
        [one.id.clone(), print::time(one.created_at), expires, one.held_bytes.to_string(), wire_name(&one.location)]
    };
    print::table(["ID", "TAKEN", "EXPIRES", "HELD", "LOCATION"], all.iter().map(row))
}

fn describe_deletion(database: &str, deletion: &DatabaseDeletion) -> String {
    let DatabaseDeletion { held_bytes, backups, connections, sandboxes, branches } = deletion;
    let mut lines = vec![format!("Deleting {database} takes {held_bytes} of data with it.")];
    if !backups.is_empty() {
        lines.push(format!("Backups that are deleted too: {}", backups.len()));
    }
    if *connections > 0 {
        lines.push(format!("Connections that are cut: {connections}"));
    }
    if !sandboxes.is_empty() {
        let ids: Vec<_> = sandboxes.iter().map(ToString::to_string).collect();
        lines.push(format!("Sandboxes that lose it: {}", ids.join(", ")));
    }
    if !branches.is_empty() {
        lines.push(format!("Branches that are kept: {}", branches.join(", ")));
    }
    lines.join("\n")
}
