//! dnsmasq does the proxy DHCP and the TFTP. It hands out no address and serves no DNS.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use if_addrs::Ifv4Addr;
use tokio::process::{Child, Command};

use super::file_names::{IPXE, SCRIPT, UKI};

pub fn start(interface: &str, address: &Ifv4Addr, server: SocketAddr, files: &Path) -> Result<Child> {
    let root = files
        .to_str()
        .filter(|path| !path.contains([',', '"']))
        .context("dnsmasq cannot take a path with a comma or a quote")?;
    ensure!(!interface.contains([',', '*', '"']), "dnsmasq would take {interface:?} for several interfaces");
    let first = if files.join(IPXE).exists() { IPXE } else { UKI };
    let options = format!(
        "conf-file=/dev/null
         no-daemon
         port=0
         interface={interface}
         except-interface=lo
         bind-interfaces
         dhcp-range={ip},proxy,{mask}
         leasefile-ro
         dhcp-no-override
         enable-tftp
         tftp-root={root}
         dhcp-pxe-vendor=PXEClient,HTTPClient,Mayfly
         dhcp-vendorclass=set:mayfly,Mayfly
         dhcp-vendorclass=set:http,HTTPClient
         dhcp-userclass=set:ipxe,iPXE
         tag-if=set:firmware,tag:!mayfly,tag:!http,tag:!ipxe
         pxe-service=tag:firmware,7,Mayfly,{first}
         pxe-service=tag:firmware,9,Mayfly,{first}
         pxe-service=tag:ipxe,7,Mayfly,http://{server}/{SCRIPT}
         pxe-service=tag:ipxe,9,Mayfly,http://{server}/{SCRIPT}
         dhcp-boot=tag:http,http://{server}/{UKI}
         dhcp-boot=tag:mayfly,http://{server}/config/mayfly.toml?mac={{mac}}&serial={{serial}}",
        ip = address.ip,
        mask = address.netmask,
    );
    let mut command = Command::new("dnsmasq");
    command
        .args(options.lines().map(|option| format!("--{}", option.trim_start())))
        .stdin(Stdio::null())
        .kill_on_drop(true);
    // One that was left behind would go on netbooting machines.
    #[cfg(target_os = "linux")]
    // SAFETY: makes one system call.
    unsafe {
        command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?))
    };
    command.spawn().context("cannot run dnsmasq: install the package dnsmasq-base")
}
