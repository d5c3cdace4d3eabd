//! `mayfly-host`: all that the appliance does beside the supervisor. Each command is one systemd unit, and as process 1
//! it is the initrd.
//!
//! The work itself is done by systemd's tools and util-linux. What is here decides, checks and explains.

mod agent;
mod apply;
mod boot;
mod boot_check;
mod bundle;
mod console;
mod data;
mod discover;
mod disks;
mod esp;
mod files;
mod history;
mod initrd;
mod install;
mod journal;
mod layout;
mod network;
mod offer;
mod settings;
mod setup;
mod signature;
mod state;
mod status;
mod support;
mod tls;
mod tool;
mod update;

use std::process::ExitCode;

use clap::Parser;

/// Part of the Mayfly appliance. systemd runs it
#[derive(Parser)]
#[command(name = "mayfly-host", version)]
enum Command {
    /// Find the configuration, install if it says so, and make ready for the supervisor
    Setup,
    /// Keep the API's certificate current
    Tls,
    /// Mark this boot good once a sandbox has run, or else go back
    BootCheck,
    /// Show the host's state on a terminal
    Console { terminal: String },
    /// Carry out one order from the supervisor
    Agent,
}

fn main() -> ExitCode {
    if std::process::id() == 1 {
        initrd::run();
    }
    let command = Command::parse();
    if !std::path::Path::new(boot::FILE).exists() {
        eprintln!("this is not a Mayfly appliance");
        return ExitCode::FAILURE;
    }
    let result = match command {
        Command::Setup => setup::run(),
        Command::Tls => tls::run(),
        Command::BootCheck => boot_check::run(),
        Command::Console { terminal } => console::run(&terminal),
        Command::Agent => agent::run(),
    };
    result.map_or_else(
        |error| {
            eprintln!("<3>{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
