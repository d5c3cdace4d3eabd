//! The supervisor: reads its configuration, wires the parts together and serves.

mod build_guest;
mod control;
mod credentials;
mod data_dir;
mod dispose;
mod fleet;
mod holder;
mod logging;
mod report;
mod restore;
mod serve;
mod services;
mod settings;
mod tls;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, FromArgMatches, Parser};
use mayfly_types::config::Config;
use mayfly_types::platform::BundledSoftware;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::settings::Settings;

/// The Mayfly supervisor
#[derive(Parser)]
#[command(name = "mayflyd", version)]
enum Command {
    /// Serve the API in the foreground
    Serve(Settings),
    /// Serve as a control plane of a fleet, in the foreground
    Control(Settings),
    /// Check the settings, and print them all as TOML
    Config(Settings),
    /// Build the guest's kernel, initramfs and roots, and install the Debian packages that are missing
    BuildGuest(build_guest::BuildGuest),
    /// Leave no VM, link, rule or cgroup on this host: hibernate persistent sandboxes, and destroy the others
    Dispose(dispose::Dispose),
    /// Make a data directory from a backup
    Restore(restore::Restore),
    /// Print the API's OpenAPI document
    Openapi,
    /// Write the man pages into a directory
    #[command(hide = true)]
    Manual { directory: PathBuf },
    /// Note the digests in a guest's directory that is to be read-only, so that its files are used in place
    #[command(hide = true)]
    SealGuest { directory: PathBuf },
    /// Serve a guest's memory to its VMM while the supervisor is still fetching it
    #[command(hide = true)]
    Pager {
        /// The name by which the supervisor knows this process
        #[arg(long)]
        id: String,
        /// The descriptors of the FUSE connection and of the partial image's files
        #[arg(num_args = 4)]
        descriptors: Vec<i32>,
    },
    /// Print what a host with these versions of a VMM and the kernel saves its guests with
    #[command(hide = true)]
    Software { vmm: mayfly_types::config::VmmChoice, version: String, kernel: String },
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mayflyd: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let matches = Command::command().get_matches();
    let given = matches.subcommand().context("no command was given")?.1;
    match Command::from_arg_matches(&matches)? {
        Command::Openapi => println!("{:#}", mayfly_api::openapi()),
        Command::Pager { descriptors, .. } => mayfly_sandbox::serve_as_pager(&descriptors)?,
        Command::SealGuest { directory } => mayfly_sandbox::seal_guest(&directory)?,
        Command::Software { vmm, version, kernel } => {
            let software = BundledSoftware::of(mayfly_sandbox::software(vmm, &version, &kernel));
            println!("{}", serde_json::json!(software))
        }
        Command::Restore(restore) => {
            require_root()?;
            prepare_process()?;
            restore.run()?
        }
        Command::Config(settings) => print!("{}", toml::to_string(&settings.resolve(given)?)?),
        Command::Manual { directory } => clap_mangen::generate_to(Command::command(), &directory)
            .with_context(|| format!("cannot write into {}", directory.display()))?,
        Command::BuildGuest(build) => build.run()?,
        Command::Serve(settings) => supervise(settings.resolve(given)?, serve::run)?,
        Command::Control(settings) => run_async(settings.resolve(given)?, control::run)?,
        Command::Dispose(dispose::Dispose { scope, settings }) => {
            supervise(settings.resolve(given)?, async |config| dispose::run(config, scope).await)?
        }
    }
    Ok(())
}

fn supervise(config: Config, work: impl AsyncFnOnce(Config) -> Result<()>) -> Result<()> {
    require_root()?;
    run_async(config, work)
}

fn run_async(config: Config, work: impl AsyncFnOnce(Config) -> Result<()>) -> Result<()> {
    logging::start(config.log_format);
    prepare_process()?;
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let outcome = runtime.block_on(work(config));
    // A name lookup or a stuck filesystem must not hold up the exit.
    runtime.shutdown_timeout(std::time::Duration::from_secs(2));
    outcome
}

fn require_root() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "the supervisor must run as root: it makes namespaces and cgroups");
    Ok(())
}

fn prepare_process() -> Result<()> {
    rustix::process::umask(0o077.into());
    // Each sandbox takes about ten descriptors.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })
        .context("cannot raise the limit on descriptors")?;
    // glibc would keep large buffers after their requests, in one arena for each thread that ever ran.
    #[cfg(target_env = "gnu")]
    // SAFETY: takes integers, and no other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reference_of_the_configuration_is_current() {
        let bounds = Config::default().bounded().into_iter().map(|(key, _, range)| (key, range)).collect();
        let text = mayfly_reference::configuration(&Command::command(), &Config::command(), &bounds);
        mayfly_reference::check("configuration.md", &text);
    }

    #[test]
    fn the_reference_of_the_api_is_current() {
        let document = mayfly_api::openapi();
        mayfly_reference::check("api.md", &mayfly_reference::api(&document));
    }
}
