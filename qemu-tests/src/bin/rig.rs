//! `./dev rig`: boots the appliance's image in QEMU, and prints how to reach it.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use mayfly_qemu_tests::appliance::{AdminKey, Bus, Disk, Login, Server, has_kvm};
use mayfly_types::host_config::HostConfig;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;

/// Boot the appliance in QEMU until Ctrl-C. Nothing of it is kept
#[derive(Parser)]
#[command(name = "./dev rig", args_override_self = true)]
struct Options {
    /// What `./dev image` made
    #[arg(long, value_name = "DIR")]
    image: PathBuf,
    /// The API's port, on 127.0.0.1
    #[arg(long, default_value = "8443")]
    port: u16,
    /// The appliance's configuration, less `admin_key_sha256`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Let the appliance reach this machine and its network
    #[arg(long)]
    online: bool,
    #[arg(long, default_value = "2", value_parser = clap::value_parser!(u32).range(1..=255))]
    cpus: u32,
    #[arg(long, default_value = "4096", value_parser = clap::value_parser!(u32).range(2048..))]
    memory_mb: u32,
    #[arg(long, default_value = "32", value_parser = clap::value_parser!(u64).range(8..=16_000))]
    disk_gb: u64,
}

/// The appliance's configuration: the line that admits the rig's key, and then the user's file.
fn config(options: &Options, key_line: &str) -> Result<String> {
    let Some(path) = &options.config else { return Ok(key_line.into()) };
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let given = HostConfig::parse(text.as_bytes()).with_context(|| path.display().to_string())?;
    ensure!(
        given.admin_key_sha256.is_none() && given.install.is_none(),
        "the rig has its own `admin_key_sha256` and disk"
    );
    Ok(format!("{key_line}{}", text.trim_start_matches('\u{feff}')))
}

/// A server whose disk holds the image, and whose API is forwarded to this machine's loopback.
fn assemble_server(options: &Options, image: &Path, directory: &Path) -> Server {
    let mut server = Server::new(directory.join("server"));
    server.processors = options.cpus;
    server.memory_mb = options.memory_mb;
    server.disks.push(Disk::blank(directory, "RIG", Bus::Virtio, options.disk_gb).holding(image).booting(1));

    let restrict = if options.online { "off" } else { "on" };
    server.add("-netdev", format!("user,id=port,restrict={restrict},hostfwd=tcp:127.0.0.1:{}-:443", options.port));
    server.add("-device", "virtio-net-pci,netdev=port,romfile=");
    server
}

fn main() -> Result<()> {
    let options = Options::parse();
    let AdminKey { key, config_line } = AdminKey::generate();
    let config = config(&options, &config_line)?;
    let image = options.image.join("disk.raw");
    ensure!(image.exists(), "there is no {}: run `./dev image`", image.display());
    let port = options.port;
    TcpListener::bind(("127.0.0.1", port)).with_context(|| format!("port {port} is not free: give --port"))?;

    // A signal ends QEMU instead of this program, which can then remove its files.
    let stop = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    stop.thread_block()?;

    let root = tempfile::Builder::new().prefix("mayfly-appliance.").tempdir_in("/var/tmp")?;
    let mut server = assemble_server(&options, &image, root.path());
    server.configure(&config);
    server.power_on();
    let began = Instant::now();
    let qemu = Pid::from_raw(server.pid() as i32);
    std::thread::spawn(move || {
        stop.wait()?;
        kill(qemu, Signal::SIGKILL)
    });
    let accelerator = if has_kvm() { "KVM" } else { "software emulation, which takes minutes" };
    eprintln!("Booting on {accelerator}. The console is logged in {}", server.directory.join("console").display());

    let login = Login { url: format!("https://127.0.0.1:{port}"), ..server.try_login(&key)? };
    let authority = root.path().join("ca.pem");
    fs::write(&authority, login.run(&["host", "ca"]))?;
    eprintln!("Ready {} s after power-on. Ctrl-C stops it", began.elapsed().as_secs());
    println!("MAYFLY_URL={}\nMAYFLY_API_KEY={key}\nMAYFLY_CA_FILE={}", login.url, authority.display());
    while server.is_on() {
        std::thread::sleep(Duration::from_millis(200));
    }
    Ok(())
}
