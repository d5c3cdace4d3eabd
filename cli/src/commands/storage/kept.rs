//! What snapshots, hibernated sandboxes and volumes have in common, and the store's upkeep.

use anyhow::Result;
use clap::Subcommand;
use mayfly_types::{Durable, InOrg, Tidied, Tier, Verification};

use crate::args::time::seconds;
use crate::client::Client;
use crate::ui::print::{self, Printer, age};

pub fn describe(all: &[Durable]) -> String {
    let row = |kept: &Durable| {
        [
            kept.kind.clone(),
            kept.name.clone(),
            kept.org.to_string(),
            kept.owner.clone(),
            age(kept.created_at),
            age(kept.last_used_at),
            format!("{}{}", kept.size_bytes, if kept.remote.is_some() { " in S3" } else { "" }),
            kept.monthly_cost_micros.to_string(),
            kept.expires_at.map_or("never".into(), print::time),
        ]
    };
    print::table(
        ["KEPT", "NAME", "ORG", "OWNER", "AGE", "UNUSED", "SIZE", "MONTHLY COST", "EXPIRES"],
        all.iter().map(row),
    )
}

pub async fn list(client: &Client, out: Printer, org: Option<String>) -> Result<()> {
    out.show(&client.get(&["kept"]).query(&InOrg { org }).fetch::<Vec<_>>().await?, |all| describe(all))
}

#[derive(Subcommand)]
pub enum Store {
    /// Read back every chunk; exits 1 if one is damaged
    Verify,
    /// Remove now what nothing needs
    #[command(visible_alias = "gc")]
    Collect,
    /// Move unused snapshots and hibernated sandboxes to the bucket now
    Tier {
        /// Those unused for this long [default: the host's `tier_after_seconds`]
        #[arg(long, value_name = "TIME", value_parser = seconds)]
        unused: Option<u64>,
    },
}

fn describe_verification(Verification { chunks, bytes, damaged }: &Verification) -> String {
    let faults = damaged
        .iter()
        .map(|damage| print::plain(&format!("{} (needed by {})", damage.error, damage.affects.join(", "))));
    faults.chain([format!("Read {chunks} chunks, {bytes}; damaged: {}", damaged.len())]).collect::<Vec<_>>().join("\n")
}

impl Store {
    pub async fn run(self, client: &Client, out: Printer) -> Result<u8> {
        let call = match self {
            Self::Verify => {
                let found: Verification =
                    print::with_spinner("Verifying", client.post(&["store", "verify"]).fetch()).await?;
                return out.show(&found, describe_verification).map(|()| u8::from(!found.damaged.is_empty()));
            }
            Self::Collect => client.post(&["store", "collect"]),
            Self::Tier { unused } => client.post(&["store", "tier"]).json(&Tier { unused_seconds: unused }),
        };
        let describe = |Tidied { moved, freed_bytes }: &Tidied| {
            moved.iter().map(|name| format!("Moved {name}\n")).chain([format!("Freed {freed_bytes}")]).collect()
        };
        out.show(&print::with_spinner("Tidying the store", call.fetch()).await?, describe)?;
        Ok(0)
    }
}
