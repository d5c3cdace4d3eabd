//! Gathers the host's state. It is asked for every second, so it runs no program.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use mayfly_types::appliance::{BOOT_IS_GOOD, HostStatus, SUPERVISOR_STATE, SupervisorState};
use mayfly_types::host_config::HostConfig;

use crate::config::network;
use crate::system::boot::{self, Boot};
use crate::system::{files, state};

pub fn hostname() -> Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned())
}

pub fn clock_is_synchronized() -> bool {
    Path::new("/run/systemd/timesync/synchronized").exists()
}

pub fn supervisor() -> Result<SupervisorState> {
    Ok(files::read(SUPERVISOR_STATE)?.map(|text| serde_json::from_str(&text)).transpose()?.unwrap_or_default())
}

fn no_kvm() -> Option<String> {
    let why = "the processor's virtualization (VT-x or AMD-V) is missing or turned off in the firmware";
    (!Path::new("/sys/module/kvm_intel").exists() && !Path::new("/sys/module/kvm_amd").exists()).then(|| why.into())
}

pub fn gather(config: &HostConfig) -> Result<HostStatus> {
    let boot = Boot::current()?;
    let state = state::read()?;
    let supervisor = supervisor()?;
    let listen = config.supervisor.get("listen").and_then(|listen| listen.as_str()?.parse::<SocketAddr>().ok());
    let is_served = |address: &_| listen.is_none_or(|listen| listen.ip().is_unspecified() || listen.ip() == *address);
    let url = |address| {
        let url = format!("https://{}", SocketAddr::new(address, listen.map_or(443, |listen| listen.port())));
        url.strip_suffix(":443").map_or(url.clone(), str::to_owned)
    };
    let summary = match state.doing {
        _ if state.failed => "failed".into(),
        Some(doing) => doing,
        None if supervisor.problem.is_some() => "failed: no sandbox can run".into(),
        None if supervisor.proven && Path::new(BOOT_IS_GOOD).exists() => "ready".into(),
        None if supervisor.ready.is_some() => "trying a sandbox".into(),
        None => "starting".into(),
    };
    Ok(HostStatus {
        hostname: hostname()?,
        version: boot.version,
        state: summary,
        problems: state.problems.into_iter().chain(supervisor.problem).collect(),
        urls: network::addresses()?.into_iter().map(|(_, address)| address).filter(is_served).map(url).collect(),
        // By then udev has loaded the modules.
        no_kvm: state.tls_fingerprint.as_ref().and_then(|_| no_kvm()),
        tls_fingerprint: state.tls_fingerprint,
        accelerator: supervisor.ready.map(|ready| ready.accelerator),
        booted_from: boot.medium.map_or("network".into(), |medium| medium.disk),
        secure_boot: boot::is_secure(),
        data: state.data,
        configuration: state.configuration,
        installed: state.installed,
        packs: state.packs,
        clock: jiff::Timestamp::now(),
        clock_synchronized: clock_is_synchronized(),
        boot_id: files::read("/proc/sys/kernel/random/boot_id")?.unwrap_or_default().trim().into(),
    })
}
