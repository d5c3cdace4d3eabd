//! From a bare boot to a place where the supervisor can start: the configuration, the install, the data partition.
//!
//! A configuration that is refused changes nothing. The stored one stays, and with none the host runs from memory, so
//! that the operator can still reach it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mayfly_types::appliance::DataPlace;

use crate::boot::Boot;
use crate::disks::{self, Device};
use crate::offer::{self, Offer, Trust};
use crate::settings::Settings;
use crate::{apply, data, esp, install, layout, network, state, tool};

/// For the console to show why.
const PAUSE_BEFORE_REBOOT: Duration = Duration::from_secs(2);

struct Setup {
    boot: Boot,
    disks: Vec<Device>,
    spared: Vec<String>,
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
    let (boot, disks) = (Boot::current()?, disks::all()?);
    let mut setup = Setup { spared: offer::spared(&boot, &disks), boot, disks, has_data: false, was_refused: false };
    let is_installed = setup.boot_disk().is_some_and(|disk| install::is_installed(&disk));
    let settings = if is_installed { setup.installed()? } else { setup.uninstalled()? };
    if !setup.has_data {
        data::open_memory()?;
    }
    data::close_tpm()?;
    if setup.has_data {
        data::keep_journal()?;
    }
    apply::all(&settings)?;
    // The supervisor picks its slots' addresses by the routes that it finds.
    state::doing("waiting for the network")?;
    network::wait();
    state::done()
}

/// Never returns, so that nothing which waits for setup starts.
fn reboot_into(disk: &Device, why: &str) -> Result<Settings> {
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
            state::problem(error).map(|()| None)
        })
    }

    fn open(&mut self, disk: &Device) -> Result<()> {
        self.has_data = data::open(disk)?;
        let path = self.has_data.then(|| disk.path.clone());
        state::change(|state| state.data_disk = path)
    }

    /// `known` says how to reach the network, if the offer is there.
    fn find_offer(&mut self, known: &Settings) -> Result<Option<Offer>> {
        let found = match offer::local(&self.boot, &self.disks) {
            Ok(None) => network::apply(&known.config).and_then(|()| offer::remote(&self.boot)),
            local => local,
        };
        self.unless_refused(found)
    }

    /// Whether an offer may take the place of what is stored, and is news.
    fn accept(&self, Offer { settings, trust }: Offer, stored: Option<&Settings>) -> Result<Option<Settings>> {
        let place = self.has_data.then(state::read).transpose()?.map(|state| state.data);
        let check = || {
            if stored.is_some_and(|stored| stored.text != settings.text) {
                let is_enough =
                    trust == Trust::Full || trust == Trust::Physical && place != Some(DataPlace::EncryptedDisk);
                ensure!(is_enough, "it would replace the one that guards this machine's data, so it must be signed");
            }
            settings.check_here(place)
        };
        if self.has_data && settings.was_offered_before()? {
            return Ok(None);
        }
        check().with_context(|| {
            format!("the configuration from {} is refused", settings.source.as_deref().unwrap_or_default())
        })?;
        Ok(Some(settings))
    }

    fn accept_or_report(&mut self, offer: Option<Offer>, stored: Option<&Settings>) -> Result<Option<Settings>> {
        let accepted = offer.map_or(Ok(None), |offer| self.accept(offer, stored));
        self.unless_refused(accepted)
    }

    fn stored(&self) -> Result<Option<Settings>> {
        if self.has_data { Settings::stored() } else { Ok(None) }
    }

    /// What an install, a reset or the API left on the ESP for a data partition that is yet to be made.
    fn handover(&self) -> Result<Option<Settings>> {
        let Some(medium) = &self.boot.medium else { return Ok(None) };
        let text = esp::reading(&medium.esp, |esp| crate::files::read(esp.0.join(esp::HANDOVER)))?;
        text.map(|text| Settings::parse(&text, "the install")).transpose()
    }

    fn installed(&mut self) -> Result<Settings> {
        self.open(&self.boot_disk().context("the boot disk has gone")?)?;
        let (stored, handover) = (self.stored()?, self.handover()?);
        let known = stored.or(handover);
        let offer = self.find_offer(&known.clone().unwrap_or_default())?;
        let accepted = self.accept_or_report(offer, known.as_ref())?;
        self.settle_on_boot_disk(accepted, known)
    }

    /// Gives the boot disk a data partition if it has none, and moves the configuration there.
    fn settle_on_boot_disk(&mut self, accepted: Option<Settings>, known: Option<Settings>) -> Result<Settings> {
        let (is_offer, settings) = (accepted.is_some(), accepted.or(known));
        if !self.has_data {
            state::doing("making the data partition")?;
            let disk = disks::at(&self.boot_disk().context("the boot disk has gone")?.path)?;
            self.open(&layout::complete(
                &disk,
                settings.as_ref().is_some_and(|settings| settings.config.data.encrypt),
            )?)?;
        }
        settings.iter().try_for_each(|settings| settings.store(is_offer))?;
        if let Some(medium) = self.boot.medium.as_ref().filter(|_| !matches!(self.handover(), Ok(None))) {
            esp::writing(&medium.esp, |esp| esp.remove_handover())?;
        }
        state::change(|state| state.is_installed = true)?;
        Ok(settings.unwrap_or_default())
    }

    /// After a netboot, or the boot of a copied image.
    fn uninstalled(&mut self) -> Result<Settings> {
        let offer = self.find_offer(&Settings::default())?;
        let config = offer.as_ref().map(|offer| offer.settings.config.clone());
        let wanted = config.as_ref().and_then(|config| config.install.as_ref());

        // An image that was copied to a fixed disk, and that is not told to install elsewhere, stays there.
        if let Some(disk) = self.boot_disk().filter(|disk| !disk.is_usb() && !disk.ro && wanted.is_none()) {
            let (known, fits) = (self.handover()?, disk.require_size(layout::SYSTEM_AND_DATA));
            let accepted = self.accept_or_report(offer, None)?;
            if self.unless_refused(fits.map(Some))?.is_none() || self.was_refused && known.is_none() {
                return Ok(accepted.unwrap_or_default());
            }
            return self.settle_on_boot_disk(accepted, known);
        }

        if let Some(disk) = install::existing(&self.disks, &self.spared, wanted)? {
            install::boot_next(disk)?;
            return reboot_into(disk, "already installed on");
        }
        if let Some(install) = wanted {
            let Some(settings) = self.accept_or_report(offer, None)? else { return Ok(Settings::default()) };
            return match install::run(&self.boot, &self.disks, &self.spared, install, &settings.text) {
                Ok(disk) => reboot_into(&disk, "installed on"),
                Err(error) => state::problem(error.context("the install failed")).map(|()| settings),
            };
        }
        self.diskless(offer)
    }

    /// Running from memory, with a data disk if the configuration names one, or if there is no configuration but one disk.
    fn diskless(&mut self, offer: Option<Offer>) -> Result<Settings> {
        let found = match offer.as_ref().map(|offer| &offer.settings.config.data.disk) {
            Some(None) => Ok(None),
            Some(Some(selector)) => disks::choose(&self.disks, selector, &self.spared).cloned().map(Some),
            None => self.only_data_disk(),
        };
        let disk = self.unless_refused(found.context("there is no data disk"))?;
        disk.iter().try_for_each(|disk| self.open(disk))?;
        let stored = self.stored()?;
        let Some(settings) = self.accept_or_report(offer, stored.as_ref())? else {
            return Ok(stored.unwrap_or_default());
        };
        if let Some(disk) = disk.filter(|_| !self.has_data) {
            let made = make_data_disk(&disks::at(&disk.path)?, &settings).map(Some).context("there is no data disk");
            self.unless_refused(made)?.iter().try_for_each(|disk| self.open(disk))?;
        }
        if self.has_data {
            settings.store(true)?;
        }
        Ok(settings)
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
