//! `./dev fleet`: runs a fleet of three hosts on this machine until it is interrupted.

use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, Result};
use clap::Parser;
use mayfly_qemu_tests::Fleet;
use nix::sys::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};

const HOSTS: usize = 3;

/// Run PostgreSQL, a bucket, two control planes behind HAProxy and three hosts, and print the fleet's URL and key
#[derive(Parser)]
struct Options {
    /// Where the fleet is served [default: 127.0.0.1:7878, or any free port]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// Flags for each host's `mayflyd serve`
    #[arg(last = true)]
    host_flags: Vec<String>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let listener = match options.listen {
        Some(address) => TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?,
        None => TcpListener::bind("127.0.0.1:7878").or_else(|_| TcpListener::bind("127.0.0.1:0"))?,
    };
    let url = format!("http://{}", listener.local_addr()?);

    // The signals are caught from here on, so that the hosts' cgroups and files are removed whenever one comes.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let catch = |number: Signal| runtime.block_on(async { signal(SignalKind::from_raw(number as i32)) });
    let mut interrupt = catch(Signal::SIGINT)?;
    let mut terminate = catch(Signal::SIGTERM)?;
    let mut hangup = catch(Signal::SIGHUP)?;

    eprintln!("Starting PostgreSQL, SeaweedFS, two control planes and HAProxy");
    let host_flags = Vec::from_iter(options.host_flags.iter().map(String::as_str));
    let fleet = Fleet::without_hosts(&["--preview-suffix", "localhost"], &host_flags, Some(listener));
    let mut fleet = fleet.context("a fleet needs micromamba, with which ./dev installs PostgreSQL and SeaweedFS")?;
    for _ in 0..HOSTS {
        let number = fleet.add_machine();
        eprintln!("Starting {}", Fleet::name_of(number));
        fleet.join(number);
    }

    println!("MAYFLY_URL={url}\nMAYFLY_API_KEY={}", fleet.centre.key);
    eprintln!("The fleet is ready. Ctrl-C stops it, and deletes all that it holds.");
    runtime.block_on(async {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {}, _ = hangup.recv() => {} }
    });
    Ok(())
}
