//! `mayfly pxe serve`: netboots machines beside whatever DHCP server gives them their addresses.

mod dnsmasq;
mod file_names;
mod http;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use if_addrs::{IfAddr, Ifv4Addr};
use tokio::signal::unix::{SignalKind, signal};

use file_names::UKI;

#[derive(Subcommand)]
pub enum Pxe {
    /// Answer firmware PXE, iPXE and UEFI HTTP boot as a proxy DHCP server, until stopped. Needs root and dnsmasq
    Serve(Serve),
}

#[derive(Args)]
pub struct Serve {
    /// The only network interface to answer on
    #[arg(long, value_name = "NAME")]
    interface: String,
    /// The `netboot` directory that `./dev image` made
    #[arg(long, value_name = "DIR")]
    files: PathBuf,
    /// Configurations, named SERIAL.toml, aa-bb-cc-dd-ee-ff.toml or default.toml, with any signatures beside them
    #[arg(long, value_name = "DIR")]
    configs: Option<PathBuf>,
    /// The HTTP port
    #[arg(long, default_value = "8069")]
    port: u16,
}

fn address_of(interface: &str) -> Result<Ifv4Addr> {
    let all = if_addrs::get_if_addrs()?;
    let with_address = all
        .into_iter()
        .filter_map(|link| if let IfAddr::V4(address) = link.addr { Some((link.name, address)) } else { None });
    let (found, others): (Vec<_>, Vec<_>) = with_address.partition(|(name, _)| name == interface);
    let others: Vec<_> = others.into_iter().map(|(name, _)| name).collect();
    let found = found.into_iter().next().map(|(_, address)| address);
    found.with_context(|| {
        format!("there is no interface {interface:?} with an IPv4 address; there are {}", others.join(", "))
    })
}

impl Pxe {
    pub async fn run(self) -> Result<()> {
        let Self::Serve(Serve { interface, files, configs, port }) = self;
        ensure!(
            files.join(UKI).is_file(),
            "{} has no {UKI}: give the `netboot` directory of an image",
            files.display()
        );
        let files = files.canonicalize()?;
        let address = address_of(&interface)?;
        if let Some(configs) = &configs {
            http::check_configs(configs)?;
        }

        let server = SocketAddr::from((address.ip, port));
        let listen = || {
            let socket = tokio::net::TcpSocket::new_v4()?;
            socket.set_reuseaddr(true)?;
            // The address alone could be reached through any other interface too.
            #[cfg(target_os = "linux")]
            socket.bind_device(Some(interface.as_bytes()))?;
            socket.bind(server)?;
            socket.listen(128)
        };
        let listener = listen().with_context(|| format!("cannot listen on {server}"))?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hangup = signal(SignalKind::hangup())?;
        let mut dnsmasq = dnsmasq::start(&interface, &address, server, &files)?;
        eprintln!("Serving on {interface}, at http://{server}");
        tokio::select! {
            served = axum::serve(listener, http::router(files, configs)) => served?,
            status = dnsmasq.wait() => bail!("dnsmasq has ended ({}); it needs root, and the ports 67, 69 and 4011", status?),
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
        Ok(dnsmasq.kill().await?)
    }
}
