//! `mayfly-host`: all that the appliance does beside the supervisor. Each command is one systemd unit, and as process 1
//! it is the initrd.
//!
//! The work itself is done by systemd's tools and util-linux. What is here decides, checks and explains.
//!
//! Each layer uses only those above it:
//!
//! | Layer | What it holds |
//! |---|---|
//! | `system` | running programs, writing files, checking signatures, and what is known of this machine and this boot |
//! | `disk` | disks, their partitions, the ESP and the data partition |
//! | `netboot` | DHCP, and fetching the system from the server that the machine was booted from |
//! | `packs` | the signed roots of the templates other than `base` |
//! | `config` | the configuration: where it is found, which one is in force, and the network that it sets up |
//! | `operations` | installing, updating, applying a configuration, and reporting on the host |
//! | `commands` | the initrd, the setup at boot, the console, and the agent that takes the supervisor's orders |

mod commands;
mod config;
mod disk;
mod netboot;
mod operations;
mod packs;
mod system;

use std::process::ExitCode;

use clap::Parser;

use crate::commands::{agent, console, initrd, setup};
use crate::operations::{boot_check, tls};
use crate::system::boot;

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
