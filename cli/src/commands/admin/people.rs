//! People, and sharing things with them.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use mayfly_types::{
    ChangePerson, CreatePerson, InOrg, OfKind, Owned, Person, Quota, Removal, Role, SharedKind, Shares, wire_name,
};
use reqwest::Method;

use crate::client::Client;
use crate::commands::admin::tenancy::{Limits, limit, role};
use crate::ui::print::{self, Printer};

#[derive(Args)]
pub struct Terms {
    #[command(flatten)]
    limits: Limits,
    /// admin, member, developer or read-only
    #[arg(long, value_parser = role)]
    role: Option<Role>,
    /// For another organization
    #[arg(long)]
    org: Option<String>,
}

#[derive(Args)]
pub struct Named {
    name: String,
    /// For another organization
    #[arg(long)]
    org: Option<String>,
}

#[derive(Subcommand)]
pub enum People {
    /// Add a person, as a developer by default. `mayfly key create --person NAME` gives them a key
    Add(Terms),
    /// List people
    Ls {
        /// For another organization
        #[arg(long)]
        org: Option<String>,
    },
    /// Change a person's role, or replace their quota
    Set {
        #[command(flatten)]
        terms: Terms,
        /// Take their own quota away
        #[arg(long, conflicts_with_all = ["sandboxes", "memory_mb", "storage_mb"])]
        no_quota: bool,
    },
    /// List what a person owns
    Owned(Named),
    /// Remove a person, end their access at once, and list what they leave
    Rm(Named),
}

fn describe_people(people: &[Person]) -> String {
    let row = |Person { name, role, quota, removed_at, .. }: &Person| {
        [
            name.clone(),
            removed_at.map_or(wire_name(role), |at| format!("removed {}", print::time(at))),
            limit(quota.sandboxes, "-"),
            limit(quota.memory_mb, "-"),
            limit(quota.storage_mb, "-"),
        ]
    };
    print::table(["NAME", "ROLE", "SANDBOXES", "MEMORY", "STORAGE"], people.iter().map(row))
}

fn describe_owned(things: &[Owned]) -> String {
    let row = |thing: &Owned| [thing.kind.clone(), thing.id.clone(), thing.name.clone().unwrap_or_default()];
    print::table(["KIND", "ID", "NAME"], things.iter().map(row))
}

impl People {
    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        let one = |person: &Person| describe_people(std::slice::from_ref(person));
        match self {
            Self::Add(Terms { limits, role, org }) => {
                let request = CreatePerson { quota: Some(limits.quota()), name: limits.name, role, org };
                out.show(&client.post(&["people"]).json(&request).fetch().await?, one)
            }
            Self::Ls { org } => {
                let people: Vec<_> = client.get(&["people"]).query(&InOrg { org }).fetch().await?;
                out.show(&people, |people| describe_people(people))
            }
            Self::Set { terms: Terms { limits, role, org }, no_quota } => {
                let quota = Some(limits.quota()).filter(|quota| no_quota || *quota != Quota::default());
                let call = client.call(Method::PATCH, &["people", &limits.name]).query(&InOrg { org });
                out.show(&call.json(&ChangePerson { role, quota }).fetch().await?, one)
            }
            Self::Owned(Named { name, org }) => {
                let things: Vec<_> = client.get(&["people", &name, "owned"]).query(&InOrg { org }).fetch().await?;
                out.show(&things, |things| describe_owned(things))
            }
            Self::Rm(Named { name, org }) => {
                let call = client.call(Method::DELETE, &["people", &name]).query(&InOrg { org });
                out.show(&call.fetch().await?, |Removal { person, left }| match left.is_empty() {
                    true => format!("{} is removed, and leaves nothing", person.name),
                    false => format!("{} is removed, and leaves:\n{}", person.name, describe_owned(left)),
                })
            }
        }
    }
}

fn kind(text: &str) -> Result<SharedKind> {
    serde_json::from_value(text.into()).ok().context("expected sandbox, snapshot, volume, database or connection")
}

#[derive(Args)]
pub struct Share {
    /// The name or id of a sandbox, a snapshot, a volume or a connection
    thing: String,
    /// People to share it with, or '*' for everybody. With none, this lists those who have it
    #[arg(value_name = "PERSON")]
    people: Vec<String>,
    /// Stop sharing it with these people
    #[arg(long, requires = "people")]
    remove: bool,
    /// Which is meant, if things of two kinds have the name
    #[arg(long, value_parser = kind)]
    kind: Option<SharedKind>,
}

impl Share {
    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        let path = ["shares", &self.thing];
        let of_kind = OfKind { kind: self.kind };
        let mut shares: Shares = client.get(&path).query(&of_kind).fetch().await?;
        if !self.people.is_empty() {
            shares.people.retain(|person| !self.people.iter().any(|named| named.eq_ignore_ascii_case(person)));
            if !self.remove {
                shares.people.extend(self.people.iter().cloned());
            }
            shares = client.call(Method::PUT, &path).query(&of_kind).json(&shares).fetch().await?;
        }
        out.show(&shares, |shares| shares.people.join("\n"))
    }
}
