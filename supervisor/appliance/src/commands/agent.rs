//! Carries out one order from the supervisor, whose connection is standard input and output.
//!
//! An order that would cut off its own answer, by a reboot or a new address, is answered first.

use std::io::{BufRead, Read, Write, stdin, stdout};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_types::appliance::{DataPlace, HostChange, HostConfigText, JournalFilter, Order, Reset, Version};
use mayfly_types::{Code, Error};
use serde::Serialize;

use crate::config::history::History;
use crate::config::offer;
use crate::config::settings::Settings;
use crate::disk::{data, disks, layout};
use crate::operations::order_error::{OrderError, invalid};
use crate::operations::{added_packs, apply, install, status, support, tls, update};
use crate::system::boot::Boot;
use crate::system::{files, journal, signature, state, tool};

const MAX_ORDER_BYTES: u64 = 64 << 20;
/// How long to wait for an answer to reach the caller.
const GRACE: Duration = Duration::from_secs(1);

/// What is left to do once the order has been answered.
enum Then {
    Nothing,
    Send(Vec<u8>),
    Stream(JournalFilter),
    Apply(Box<Settings>),
    Reboot,
}

struct Answer {
    value: serde_json::Value,
    then: Then,
}

type Outcome = Result<Answer, OrderError>;

fn answer_then(value: impl Serialize, then: Then) -> Outcome {
    Ok(Answer { value: serde_json::to_value(value).map_err(Error::internal)?, then })
}

fn answer(value: impl Serialize) -> Outcome {
    answer_then(value, Then::Nothing)
}

fn send(body: impl Into<Vec<u8>>) -> Outcome {
    answer_then((), Then::Send(body.into()))
}

fn changed(message: impl Into<String>, version: Option<Version>, then: Then) -> Outcome {
    let rebooting = matches!(then, Then::Reboot);
    answer_then(HostChange { message: message.into(), version, rebooting }, then)
}

pub fn run() -> Result<()> {
    let mut line = String::new();
    stdin().lock().take(MAX_ORDER_BYTES).read_line(&mut line)?;
    let order: Order = serde_json::from_str(&line).ok().context("the order cannot be read")?;
    let is_change = matches!(
        order,
        Order::SetConfig(_)
            | Order::Update { .. }
            | Order::AddPack
            | Order::RemovePack { .. }
            | Order::Rollback
            | Order::Reboot
            | Order::Reset { .. }
    );
    let change_lock = files::lock_file("change")?;
    let outcome = match is_change {
        true if change_lock.try_lock().is_err() => {
            Err(Code::Conflict.with("another change to the host is under way").into())
        }
        true => {
            let outcome = carry_out(order);
            state::done().map_err(OrderError::Failed).and(outcome)
        }
        false => carry_out(order),
    };
    let (reply, then) = match outcome {
        Ok(Answer { value, then }) => (Ok(value), then),
        Err(error) => (Err(Error::from(error)), Then::Nothing),
    };
    // What has been decided goes ahead even if nobody hears of it.
    let told = writeln!(stdout(), "{}", serde_json::json!(reply));
    follow_up(then).and(told.context("cannot answer"))
}

fn follow_up(then: Then) -> Result<()> {
    match then {
        Then::Nothing => Ok(()),
        Then::Send(body) => Ok(stdout().write_all(&body).and_then(|()| stdout().flush())?),
        Then::Stream(filter) => {
            // A journal that is followed may stay silent for long after its reader has gone. systemd ends journalctl.
            std::thread::spawn(|| std::process::exit(stdin().read(&mut [0]).is_err().into()));
            journal::copy(filter, stdout())
        }
        Then::Apply(settings) => {
            std::thread::sleep(GRACE);
            state::change(|state| state.problems.clear())?;
            apply::all(&settings).or_else(|error| state::problem(error.context("cannot apply the configuration")))
        }
        Then::Reboot => {
            state::doing("rebooting")?;
            std::thread::sleep(GRACE);
            tool::reboot()
        }
    }
}

fn carry_out(order: Order) -> Outcome {
    let boot = Boot::current()?;
    match order {
        Order::Status => answer(status::gather(&Settings::current()?.config)?),
        Order::Config => answer(Settings::current()?.config.without_secrets()?),
        Order::Authority => send(tls::authority_certificate()?),
        Order::SupportBundle(supervisor) => send(support::bundle(&supervisor)?),
        Order::RecoveryKey => send(
            files::read(data::kept(data::RECOVERY_KEY))?
                .ok_or(Code::NotFound.with("the data partition is not encrypted"))?,
        ),
        Order::Journal { unit, sandbox, lines, follow } => {
            answer_then((), Then::Stream(JournalFilter { unit, sandbox, lines: Some(lines), follow }))
        }
        Order::SetConfig(request) => configure(&boot, &request),
        Order::Update { force, hibernated } => {
            let version = update::install(&boot, stdin().lock(), force, &hibernated)?;
            changed(format!("Version {version} is installed, and the next boot tries it"), Some(version), Then::Nothing)
        }
        Order::AddPack => changed(added_packs::add(stdin().lock())?, None, Then::Nothing),
        Order::RemovePack { template } => changed(added_packs::remove(&template)?, None, Then::Nothing),
        Order::Rollback => match update::roll_back(&boot)? {
            version if version == boot.version => {
                changed(format!("The update is called off, and {version} stays"), Some(version), Then::Nothing)
            }
            version => changed(format!("Rebooting into version {version}"), Some(version), Then::Reboot),
        },
        Order::Reboot => changed("Rebooting", None, Then::Reboot),
        Order::Reset { request, go } => reset(&boot, request, go),
    }
}

fn checked(history: &History, text: &str, signature: Option<&str>, data: Option<DataPlace>) -> Result<Settings, Error> {
    let check = || {
        let settings = Settings::parse(text, "the API")?;
        if let Some(signature) = signature {
            signature::verify(signature::CONFIG_KEYS, text.as_bytes(), &hex::decode(signature)?)?;
        } else if history.is_unvouched && history.newest_text() != Some(text) {
            let keys = settings.config.keys_that_reach_disks();
            let why = "this host took its admin key from an unsigned file on the network";
            ensure!(keys.is_empty(), "it sets `{}` and {why}, so it must be signed", keys.join("`, `"));
        }
        settings.check_here(data)?;
        Ok(settings)
    };
    check().map_err(|error| Error::invalid(format!("the configuration is refused: {error:#}")))
}

fn configure(boot: &Boot, HostConfigText { toml, signature }: &HostConfigText) -> Outcome {
    let place = Some(state::read()?.data).filter(|place| *place != DataPlace::Memory);
    let mut history = History::stored()?.unwrap_or_default();
    let settings = checked(&history, toml, signature.as_deref(), place)?;
    history.push(&settings);
    if place.is_some() {
        update::require_good_boot()?;
        if settings.config.install.is_some() && !state::read()?.is_installed {
            return invalid("this host is using its data disk: `install` is taken only at boot");
        }
        history.store()?;
        return changed("The configuration is stored, and is being applied", None, Then::Apply(settings.into()));
    }

    let disks = disks::settled()?;
    if let Some(wanted) = &settings.config.install {
        let disk = install::run(boot, &disks, &offer::spared(boot, &disks), wanted, &history);
        let disk = disk.map_err(|error| Code::Conflict.with(format!("the install failed: {error:#}")))?;
        return changed(format!("Installed on {}; rebooting", disk.describe()), None, Then::Reboot);
    }
    let can_grow = |path: &str| {
        disks
            .iter()
            .any(|disk| disk.path == path && !disk.is_usb() && !disk.ro && disk.size >= layout::SYSTEM_AND_DATA.0)
    };
    if let Some(medium) = boot.medium.as_ref().filter(|medium| can_grow(&medium.disk)) {
        history.hand_over(&medium.esp)?;
        return changed("The configuration is stored; rebooting to make the data partition", None, Then::Reboot);
    }
    if settings.config.data.disk.is_some() {
        return invalid("`data.disk` is taken only at boot: put it in the configuration that the machine boots with");
    }
    history.store()?;
    changed(
        "The configuration is being applied. This host runs from memory, so it lasts until a reboot",
        None,
        Then::Apply(settings.into()),
    )
}

fn reset(boot: &Boot, Reset { hostname, toml, signature, .. }: Reset, go: bool) -> Outcome {
    let state = state::read()?;
    let name = status::hostname()?;
    if hostname != name {
        return invalid(format!("`hostname` is not this host's, which is {name:?}"));
    }
    let disk = state.data_disk.ok_or(Code::Unsupported.with("this host runs from memory: a reboot resets it"))?;
    let medium = boot.medium.as_ref().filter(|_| state.is_installed);
    if medium.is_none() && toml.is_some() {
        return invalid("this host is not installed, so it takes its configuration at boot");
    }
    let mut history = History::stored()?.unwrap_or_default();
    let current = Settings::current()?;
    if toml.is_none() && state.data == DataPlace::EncryptedDisk && !current.config.data.encrypt {
        return invalid("the configuration no longer sets `data.encrypt`: give the one to start again with");
    }
    let settings = checked(&history, &toml.unwrap_or(current.text), signature.as_deref(), None)?;
    history.start_afresh(&settings);
    update::require_good_boot()?;
    if !go {
        return changed("It can be reset", None, Then::Nothing);
    }
    if let Some(medium) = medium {
        history.hand_over(&medium.esp)?;
    }
    data::condemn(&disks::at(&disk)?)?;
    changed("Rebooting to erase the data partition", None, Then::Reboot)
}
