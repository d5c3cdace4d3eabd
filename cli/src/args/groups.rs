//! Flags that several commands share.

use anyhow::{Context, Result};
use clap::Args;
use mayfly_types::{Egress, NetworkPolicy, UseDatabase};

use crate::args::values::pair;

#[derive(Args)]
pub struct Policy {
    /// Allow no network at all
    #[arg(long, conflicts_with = "allow")]
    no_network: bool,
    /// Allow only this CIDR, host name or *.domain (repeatable)
    #[arg(long, value_name = "DESTINATION")]
    allow: Vec<String>,
}

impl Policy {
    pub fn chosen(self) -> Option<NetworkPolicy> {
        let egress =
            if self.no_network { Some(Egress::None) } else { (!self.allow.is_empty()).then_some(Egress::Allow) };
        egress.map(|egress| NetworkPolicy { egress, allow: self.allow })
    }
}

#[derive(Args)]
pub struct WithDatabase {
    /// Give it this database, as DATABASE_URL
    #[arg(long, value_name = "DATABASE", conflicts_with = "database_branch")]
    database: Option<String>,
    /// Give it a branch of this database, which is destroyed with it
    #[arg(long, value_name = "DATABASE")]
    database_branch: Option<String>,
}

impl WithDatabase {
    pub fn chosen(self) -> Option<UseDatabase> {
        let branch = self.database_branch.is_some();
        self.database.or(self.database_branch).map(|name| UseDatabase { name, branch })
    }
}

#[derive(Args)]
pub struct Logins {
    /// A registry, and the variable of yours that holds USER:PASSWORD for it (repeatable)
    #[arg(long, value_name = "REGISTRY=VARIABLE", value_parser = login)]
    pub registry_auth: Vec<(String, String)>,
}

fn login(text: &str) -> Result<(String, String)> {
    let (registry, name) = pair(text)?;
    Ok((registry, std::env::var(name).context("expected REGISTRY=VARIABLE, with a variable that is set")?))
}
