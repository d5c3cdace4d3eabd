//! `mayflyd dispose`: a supervisor that serves nobody. It adopts what the last one left, sends all of it down the usual
//! way out, and succeeds only if an audit then finds nothing.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use mayfly_databases::DatabaseKinds;
use mayfly_ledger::Ledger;
use mayfly_sandbox::{HostParts, OpenedHost, Sandboxes, open_host};
use mayfly_tenancy::{Caller, Tenancy};
use mayfly_types::config::{AcceleratorChoice, Config, LauncherChoice, OnStop};
use mayfly_types::{Finding, Key, Reason, Role};
use tokio_util::sync::CancellationToken;

use crate::data_dir::{DataDir, write_durably};
use crate::fleet::Joined;
use crate::services::open_databases;
use crate::settings::Settings;
use crate::{credentials, holder};

/// Is in the data directory while the ledger is the only record of something outside the host. A purge looks for it.
const OUTSIDE_NOTE: &str = "outside";

#[derive(Args)]
pub struct Dispose {
    #[command(flatten)]
    pub scope: Scope,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args, Clone, Copy)]
pub struct Scope {
    /// First stop the supervisor that is using the data directory
    #[arg(long)]
    stop: bool,
    /// Leave nothing outside the host either: destroy persistent sandboxes too, and delete the snapshots in the bucket
    #[arg(long)]
    all: bool,
}

pub async fn run(config: Config, scope: Scope) -> Result<()> {
    let unreadable = || format!("cannot read {}", config.data_dir.display());
    if !fs::exists(config.data_dir.join("instance")).with_context(unreadable)? {
        println!("No supervisor has used {}.", config.data_dir.display());
        return Ok(());
    }
    if scope.stop {
        holder::stop(&config.data_dir).await.context("cannot stop the supervisor")?;
    }
    let data = DataDir::claim(&config.data_dir)?;
    let config = for_disposal(Config { data_dir: data.path.clone(), ..config })?;
    let ledger = Ledger::open(&data.path.join("ledger.db"))?;
    let vault = credentials::vault(&config, &ledger).await?;
    let clock = mayfly_util::system_clock();
    let tenancy = Arc::new(Tenancy::new(ledger.clone(), vault.clone(), clock.clone()));

    let link = mayfly_fleet::resume(&config, &ledger, &vault).await?;
    let database_kinds = DatabaseKinds::default();
    let mut parts = HostParts {
        config: Arc::new(config),
        instance: data.instance.clone(),
        ledger: ledger.clone(),
        vault,
        clock,
        kinds: database_kinds.all(),
        fleet: None,
        fleet_bucket: None,
    };
    if let Some(link) = link {
        Joined::new(link, &parts.config)?.add_to(&mut parts);
    }
    let opened = open_host(parts.clone()).await?;
    let mut problems = empty(&parts, &opened, &tenancy, &database_kinds, scope).await?;
    if let Err(error) = opened.host.close().await {
        problems.push(format!("{error:#}"));
    }
    let outside = mayfly_sandbox::outside_resources_left(&ledger).await?;
    note_outside(&data.path.join(OUTSIDE_NOTE), outside)?;
    if scope.all && outside > 0 {
        problems.push(format!("{outside} resources outside this host are still there"));
    }
    ensure!(problems.is_empty(), "not everything is confirmed gone:\n  {}", problems.join("\n  "));
    data.mark_disposed()?;
    println!("No VM, link, rule or cgroup of {} is left.", data.path.display());
    Ok(())
}

fn for_disposal(mut config: Config) -> Result<Config> {
    config.on_stop = OnStop::Destroy;
    // A host that has lost KVM must still be able to get rid of Mayfly.
    if config.accelerator == AcceleratorChoice::Kvm {
        config.accelerator = AcceleratorChoice::Auto;
    }
    // This is no service, but the supervisor may have been one, whose VMs are units.
    let may_have_units = sd_notify::booted()? && fs::exists("/sys/fs/cgroup/cgroup.controllers")?;
    if config.launcher == LauncherChoice::Auto && may_have_units {
        config.launcher = LauncherChoice::Systemd;
    }
    Ok(config)
}

/// Gives all that went wrong. Once it has begun to destroy, one step's failure stops no other.
async fn empty(
    parts: &HostParts,
    opened: &OpenedHost,
    tenancy: &Arc<Tenancy>,
    database_kinds: &DatabaseKinds,
    scope: Scope,
) -> Result<Vec<String>> {
    // A supervisor makes this organization before it makes anything else.
    let Some(org) = tenancy.orgs().await?.into_iter().find(|org| org.operator) else { return Ok(Vec::new()) };
    // Root needs no key. The event log names this in the place of one.
    let name = "mayflyd-dispose".to_owned();
    let key = Key {
        id: name.clone().into(),
        org: org.id.clone(),
        name,
        role: Role::Admin,
        person: None,
        sandbox: None,
        created_at: (parts.clock)(),
        expires_at: None,
        revoked_at: None,
    };
    let caller = Caller::new(org, key, None);

    let sandboxes = Sandboxes::start(opened.host.clone(), &CancellationToken::new()).await?;
    // No database is started. This only releases the roles and the branches of sandboxes.
    let databases = open_databases(parts, opened, tenancy, &sandboxes);
    database_kinds.bind(&databases);
    let mut steps: Vec<Result<()>> = Vec::new();
    if scope.all {
        sandboxes.end_all(Reason::Requested).await;
        steps.push(opened.catalog.delete_remote(&caller).await.context("cannot empty the bucket"));
    } else {
        sandboxes.hibernate_persistent().await.context("nothing was destroyed: make room, or give `--all`")?;
    }
    steps.push(sandboxes.repair(&caller).await.map(drop).context("cannot remove the orphans"));
    steps.push(sandboxes.stop().await.map_err(Into::into));
    let mut problems: Vec<_> = steps.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    match sandboxes.audit().await {
        Ok(mut audit) => {
            // Nothing in the bucket was to go.
            audit.unobserved.retain(|finding| scope.all || finding.kind != mayfly_catalog::kind::REMOTE_OBJECT);
            problems.extend([audit.orphans, audit.draining, audit.unobserved].concat().iter().map(describe));
        }
        Err(error) => problems.push(format!("cannot audit the host: {error}")),
    }
    Ok(problems)
}

fn describe(Finding { kind, name, holder, error }: &Finding) -> String {
    let of = holder.as_ref().map(|holder| format!(" of {holder}")).unwrap_or_default();
    format!("{kind} {name}{of}: {}", error.as_deref().unwrap_or("it is still there"))
}

fn note_outside(note: &Path, count: usize) -> Result<()> {
    if count > 0 {
        let text = format!("Hibernated sandboxes and snapshots still have resources outside this host ({count}).");
        println!("{text}");
        write_durably(note, &text)
    } else if fs::exists(note)? {
        fs::remove_file(note).with_context(|| format!("cannot remove {}", note.display()))
    } else {
        Ok(())
    }
}
