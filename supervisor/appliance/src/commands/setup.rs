//! From a bare boot to a place where the supervisor can start: the configuration, the install, the data partition.
//!
//! A configuration that is refused changes nothing. The stored one stays, and with none the host runs from memory, so
//! that the operator can still reach it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mayfly_types::appliance::DataPlace;

use crate::config::history::History;
use crate::config::network;
use crate::config::offer::{self, Offer, Trust};
use crate::config::settings::Settings;
use crate::disk::disks::{self, Device};
use crate::disk::{data, esp, layout};
use crate::operations::{apply, install, netboot_extras};
use crate::packs::mounts;
use crate::system::boot::Boot;
use crate::system::{state, tool};

/// This gives the console the time to show why the host reboots.
const PAUSE_BEFORE_REBOOT: Duration = Duration::from_secs(2);

struct Setup {
    boot: Boot,
    disks: Vec<Device>,
    spared: Vec<String>,
    history: History,
    /// Whether the data partition has been opened.
    has_data: bool,
    /// A configuration was offered, and could not be used.
    was_refused: bool,
}

pub fn run() -> Result<()> {
    let result = set_up();
    if let Err(error) = &result {
        state::change(|state| {
            (state.failed, state.problems) = (true, [&state.problems[..], &[format!("{error:#}")]].concat())
        })?;
    }
    result
}

fn set_up() -> Result<()> {
    state::doing("starting")?;
    let boot = Boot::current()?;
    let disks = disks::all()?;
    let spared = offer::spared(&boot, &disks);
    let history = History::default();
    let mut setup = Setup { boot, disks, spared, history, has_data: false, was_refused: false };
    if setup.boot_disk().is_some_and(|disk| install::is_installed(&disk)) {
        setup.installed()?;
    } else {
        setup.uninstalled()?;
    }
    if !setup.has_data {
        data::open_memory()?;
    }
    data::close_tpm()?;
    // If the data partition is full, only the supervisor can make room, so these must not stop it.
    setup.store().context("cannot store the configuration").or_else(state::problem)?;
    if setup.has_data {
        data::keep_journal().context("the journal is not being kept").or_else(state::problem)?;
    }
    setup.history.report_if_unreadable()?;
    netboot_extras::fetch_for_serving(&setup.boot)?;
    mounts::mount_all(&setup.boot)?;
    apply::all(&setup.history.settings())?;
    // The supervisor picks its slots' addresses by the routes that it finds.
    state::doing("waiting for the network")?;
    network::wait();
    state::done()
}

/// Never returns, so that nothing which waits for setup starts.
fn reboot_into(disk: &Device, why: &str) -> Result<()> {
    state::doing(&format!("{why} {}; rebooting", disk.describe()))?;
    std::thread::sleep(PAUSE_BEFORE_REBOOT);
    tool::reboot()?;
    loop {
        std::thread::park();
    }
}

impl Setup {
    fn boot_disk(&self) -> Option<Device> {
        self.disks.iter().find(|disk| self.boot.medium.as_ref().is_some_and(|medium| medium.disk == disk.path)).cloned()
    }

    /// Turns a failure into a problem on the console.
    fn unless_refused<T>(&mut self, result: Result<Option<T>>) -> Result<Option<T>> {
        result.or_else(|error| {
            self.was_refused = true;
            state::problem(error)?;
            Ok(None)
        })
    }

    fn open(&mut self, disk: &Device) -> Result<()> {
        self.has_data = data::open(disk)?;
        if self.has_data
            && let Some(stored) = History::stored()?
        {
            self.history = stored;
        }
        let path = self.has_data.then(|| disk.path.clone());
        state::change(|state| state.data_disk = path)
    }

    /// Reads what an install, a reset or the API left on the ESP for a data partition that is yet to be made.
    fn read_handover(&mut self) -> Result<()> {
        let found = self.boot.medium.as_ref().map_or(Ok(None), |medium| History::handed_over(&medium.esp));
        self.history = self.unless_refused(found)?.unwrap_or_default();
        Ok(())
    }

    fn store(&self) -> Result<()> {
        self.history.store()?;
        match self.boot.medium.as_ref().filter(|_| self.has_data) {
            Some(medium) if !matches!(History::handed_over(&medium.esp), Ok(None)) => {
                esp::writing(&medium.esp, |esp| esp.remove_handover())
            }
            _ => Ok(()),
        }
    }

    fn find_offer(&mut self) -> Result<Option<Offer>> {
        let found = match offer::local(&self.boot, &self.disks) {
            Ok(None) => network::apply(&self.history.settings().config).and_then(|()| offer::remote(&self.boot)),
            local => local,
        };
        // A slow controller may have shown its disks meanwhile.
        self.disks = disks::settled()?;
        self.spared = offer::spared(&self.boot, &self.disks);
        self.unless_refused(found)
    }

    /// Takes an offer if it is news and may replace what is stored, and tells whether it did.
    fn consider(&mut self, offer: Option<Offer>) -> Result<bool> {
        let Some(Offer { settings, trust }) = offer.filter(|offer| !self.history.was_offered(&offer.settings)) else {
            return Ok(false);
        };
        let place = self.has_data.then(state::read).transpose()?.map(|state| state.data);
        let check = || {
            if self.history.newest_text().is_some_and(|stored| stored != settings.text) {
                let is_enough =
                    trust == Trust::Full || trust == Trust::Physical && place != Some(DataPlace::EncryptedDisk);
                ensure!(is_enough, "it would replace the one that guards this machine's data, so it must be signed");
            }
            settings.check_here(place).map(Some)
        };
        let source = settings.source.as_deref().unwrap_or_default();
        let checked = check().with_context(|| format!("the configuration from {source} is refused"));
        let is_taken = self.unless_refused(checked)?.is_some();
        if is_taken {
            self.history.push_offer(&settings);
            self.history.is_unvouched |= trust == Trust::None && settings.config.admin_key_sha256.is_some();
        }
        Ok(is_taken)
    }

    fn installed(&mut self) -> Result<()> {
        self.read_handover()?;
        self.open(&self.boot_disk().context("the boot disk has gone")?)?;
        let offer = self.find_offer()?;
        self.consider(offer)?;
        self.settle_on_boot_disk()
    }

    /// Gives the boot disk a data partition if it has none.
    fn settle_on_boot_disk(&mut self) -> Result<()> {
        if !self.has_data {
            state::doing("making the data partition")?;
            let disk = disks::at(&self.boot_disk().context("the boot disk has gone")?.path)?;
            self.open(&layout::complete(&disk, self.history.settings().config.data.encrypt)?)?;
        }
        state::change(|state| state.is_installed = true)
    }

    /// Sets up a host that was netbooted, or booted from a copied image.
    fn uninstalled(&mut self) -> Result<()> {
        self.read_handover()?;
        let offer = self.find_offer()?;
        let wanted = offer.as_ref().and_then(|offer| offer.settings.config.install.clone());

        // An image that was copied to a fixed disk, and that is not told to install elsewhere, stays there.
        if let Some(disk) = self.boot_disk().filter(|disk| !disk.is_usb() && !disk.ro && wanted.is_none()) {
            self.consider(offer)?;
            let fits = self.unless_refused(disk.require_size(layout::SYSTEM_AND_DATA).map(Some))?.is_some();
            if !fits || self.was_refused && self.history.newest_text().is_none() {
                return Ok(());
            }
            layout::make_unique(&disk)?;
            return self.settle_on_boot_disk();
        }

        let existing = install::existing(&self.disks, &self.spared, wanted.as_ref());
        if let Ok(Some(disk)) = existing {
            install::boot_next(disk)?;
            return reboot_into(disk, "already installed on");
        }
        self.connect_to_boot_server()?;
        if let Err(error) = existing {
            state::problem(error)?;
            return self.consider(offer).map(drop);
        }

        let Some(install) = wanted else { return self.diskless(offer) };
        if !self.consider(offer)? {
            return Ok(());
        }
        match install::run(&self.boot, &self.disks, &self.spared, &install, &self.history) {
            Ok(disk) => reboot_into(&disk, "installed on"),
            Err(error) => state::problem(error.context("the install failed")),
        }
    }

    /// After a netboot, brings the network up as the initrd had it. No configuration has been taken yet.
    fn connect_to_boot_server(&self) -> Result<()> {
        if self.boot.server.is_some() {
            network::apply(&self.history.settings().config)?;
            network::wait();
        }
        Ok(())
    }

    /// Running from memory, with a data disk if the configuration names one, or if there is no configuration but one disk.
    fn diskless(&mut self, offer: Option<Offer>) -> Result<()> {
        let found = match offer.as_ref().map(|offer| &offer.settings.config.data.disk) {
            Some(None) => Ok(None),
            Some(Some(selector)) => disks::choose(&self.disks, selector, &self.spared).cloned().map(Some),
            None => self.only_data_disk(),
        };
        let disk = self.unless_refused(found.context("there is no data disk"))?;
        if let Some(disk) = &disk {
            self.open(disk)?;
        }
        if self.consider(offer)?
            && let Some(disk) = disk.filter(|_| !self.has_data)
        {
            let made = make_data_disk(&disks::at(&disk.path)?, &self.history.settings());
            self.unless_refused(made.map(Some).context("there is no data disk"))?
                .iter()
                .try_for_each(|disk| self.open(disk))?;
        }
        Ok(())
    }

    fn only_data_disk(&self) -> Result<Option<Device>> {
        match &self.disks.iter().filter(|disk| disk.data().is_some()).collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [disk] => Ok(Some((*disk).clone())),
            _ => bail!("several disks have a data partition, and no configuration chooses among them"),
        }
    }
}

fn make_data_disk(disk: &Device, settings: &Settings) -> Result<Device> {
    disk.require_size(layout::DATA_ALONE)?;
    if !settings.config.data.wipe {
        disk.require_blank("data.wipe")?;
    }
    state::doing(&format!("making the data partition on {}", disk.describe()))?;
    layout::write_data_alone(disk, settings.config.data.encrypt)
}
