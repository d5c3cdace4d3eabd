//! A datacenter's network with no route out: a switch, a DHCP server that knows nothing of Mayfly, and an operator.

use std::cell::Cell;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sched::{CloneFlags, unshare};

use crate::appliance::disk::{Bus, Disk};
use crate::appliance::login::Login;
use crate::appliance::server::Server;
use crate::appliance::tools::AdminKey;
use crate::support::process::{Owned, program, succeeded};
use crate::support::wait::{eventually, until};

/// How a port boots from the network. A port that does is first in the boot order.
#[derive(Clone, Copy, PartialEq)]
pub enum Netboot {
    Never,
    Pxe,
    Http,
}

/// A network of appliances, and the operator's machine on it.
pub struct Lab {
    /// The admin key that `config` admits.
    pub key: String,
    /// The line of a configuration that admits `key`.
    key_line: String,
    /// How many ports of the switch are in use.
    ports: Cell<u8>,
    services: Vec<Owned>,
    root: tempfile::TempDir,
}

impl Lab {
    /// The address of the operator's machine.
    pub const ADDRESS: &str = "10.77.0.1";

    /// Moves the calling thread into a new network namespace.
    pub fn open() -> Self {
        Self::with_dhcp_options("")
    }

    /// Opens a lab whose DHCP server has these lines of dnsmasq's configuration too.
    pub fn with_dhcp_options(options: &str) -> Self {
        unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root: run them through ./dev");
        let root = tempfile::Builder::new().prefix("mayfly-lab.").tempdir_in("/var/tmp").unwrap();
        let AdminKey { key, config_line } = AdminKey::generate();
        let mut lab = Self { key, key_line: config_line, ports: Cell::new(0), services: Vec::new(), root };
        lab.sh(&format!(
            "ip link set lo up; ip link add lab up type bridge; ip address add {}/24 dev lab
             mkdir configs; ssh-keygen -q -t ed25519 -N '' -C operator -f ssh-key",
            Self::ADDRESS
        ));

        fs::write(lab.path("dnsmasq.conf"), options).unwrap();
        let dhcp = format!(
            "ip link add dhcp up type veth peer name dhcp netns {}; ip address add 10.77.0.2/24 dev dhcp
             exec dnsmasq --conf-file=dnsmasq.conf --no-daemon --port=0 --no-ping --dhcp-leasefile=leases --dhcp-option=3 \
               --dhcp-range=10.77.0.100,10.77.0.199",
            nix::unistd::gettid()
        );
        lab.start("dhcp", Command::new("unshare").args(["--net", "sh", "-ec", &dhcp]), "DHCP, IP range");
        lab.sh("ip link set dhcp up master lab");
        lab
    }

    /// One of the images that `scripts/test-images` made. Version 0 is the last release's.
    pub fn image(version: &str) -> PathBuf {
        let image = program("guest").with_file_name("images").join(version);
        assert!(image.join("SHA256SUMS").exists(), "{image:?} has not been built: run this through ./dev");
        image
    }

    /// The path of a file on the operator's machine.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(name)
    }

    /// Runs a script on the operator's machine, and gives its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        succeeded(Command::new("bash").args(["-euo", "pipefail", "-c", script]).current_dir(self.root.path()))
    }

    /// Starts a service, and waits until its log has the text `ready`.
    fn start(&mut self, name: &str, command: &mut Command, ready: &str) {
        let log = File::create(self.path(format!("{name}.log"))).unwrap();
        self.services.push(Owned::start(command.current_dir(self.root.path()).stdin(Stdio::null()).stderr(log)));
        eventually("a service is ready", || if self.log(name).contains(ready) { Ok(()) } else { Err(self.log(name)) });
    }

    /// The log of the service `dhcp`, `http` or `pxe`.
    pub fn log(&self, name: &str) -> String {
        fs::read_to_string(self.path(format!("{name}.log"))).unwrap_or_default()
    }

    /// Starts `mayfly pxe serve` with the image in `files`.
    pub fn serve_pxe(&mut self, files: &Path) {
        self.serve_pxe_with(&program("mayfly"), files);
    }

    /// Starts `pxe serve` of this build of the CLI.
    pub fn serve_pxe_with(&mut self, mayfly: &Path, files: &Path) {
        let mut command = Command::new(mayfly);
        command.args(["pxe", "serve", "--interface", "lab", "--configs", "configs", "--files"]).arg(files);
        self.start("pxe", &mut command, "TFTP root");
    }

    /// Serves a directory of the operator's machine by plain HTTP, on port 80.
    pub fn serve_http(&mut self, directory: &str) {
        let mut command = Command::new("bash");
        command.args([
            "-c",
            &format!("exec python3 -u -m http.server --bind {} --directory {directory} 80 >&2", Self::ADDRESS),
        ]);
        self.start("http", &mut command, "Serving HTTP");
    }

    /// A configuration with the admin key, and then `more`.
    pub fn config(&self, more: &str) -> String {
        format!("{}{more}\n", self.key_line)
    }

    /// A configuration with the admin key, that lets the operator in by SSH, and then `more`.
    pub fn config_with_ssh(&self, more: &str) -> String {
        let key = fs::read_to_string(self.path("ssh-key.pub")).unwrap();
        self.config(&format!("ssh_authorized_keys = [{:?}]\n{more}", key.trim()))
    }

    /// Puts a configuration where `mayfly pxe serve` finds it.
    pub fn offer(&self, name: &str, config: &str) {
        fs::write(self.path(format!("configs/{name}.toml")), config).unwrap();
    }

    /// Signs a configuration that was offered, with the images' key.
    pub fn sign(&self, name: &str) {
        let key = Self::image("1").with_file_name("keys/config.key");
        let file = self.path(format!("configs/{name}.toml"));
        succeeded(Command::new(program("mayfly")).args(["host", "sign-config", "--key"]).arg(key).arg(file));
    }

    /// A blank disk of 32 GB.
    pub fn disk(&self, serial: &str, bus: Bus) -> Disk {
        Disk::blank(self.root.path(), serial, bus, 32)
    }

    /// A disk that the image has been copied to.
    pub fn medium(&self, serial: &str, bus: Bus) -> Disk {
        self.medium_of("1", serial, bus)
    }

    /// A disk that the image of this version has been copied to.
    pub fn medium_of(&self, version: &str, serial: &str, bus: Bus) -> Disk {
        self.disk(serial, bus).holding(&Self::image(version).join("disk.raw")).booting(2)
    }

    /// A small FAT drive with a configuration on it.
    pub fn config_drive(&self, config: &str) -> Disk {
        let drive = Disk::blank(self.root.path(), "CONFIG", Bus::Usb, 1);
        fs::write(self.path("mayfly.toml"), config).unwrap();
        self.sh("mkfs.vfat -n MAYFLYCONF CONFIG.raw; mcopy -i CONFIG.raw mayfly.toml ::");
        drive
    }

    /// The MAC address of the lab's port with this number. They count from 1.
    pub fn mac(port: u8) -> String {
        format!("52:54:00:77:00:{port:02x}")
    }

    /// A server with one port. Its name is its serial number.
    pub fn server(&self, name: &str, netboot: Netboot, disks: Vec<Disk>) -> Server {
        let mut server = Server::new(self.path(name));
        server.disks = disks;
        server.add("-smbios", format!("type=1,serial={name}"));
        // Mitigations slow the emulation, and have nothing to guard against there.
        server.add("-smbios", "type=11,value=io.systemd.stub.kernel-cmdline-extra=mitigations=off");
        let ipv4_pxe = if netboot == Netboot::Http { "n" } else { "y" };
        server.add("-fw_cfg", "name=opt/org.tianocore/IPv6Support,string=n");
        server.add("-fw_cfg", format!("name=opt/org.tianocore/IPv4PXESupport,string={ipv4_pxe}"));
        self.connect(&mut server, netboot);
        server
    }

    /// Gives the server one more port, whose end at the switch is `port` and its number.
    pub fn connect(&self, server: &mut Server, netboot: Netboot) {
        let port = self.ports.get() + 1;
        self.ports.set(port);
        self.sh(&format!("ip tuntap add port{port} mode tap; ip link set port{port} up master lab"));

        let mac = Self::mac(port);
        let boot = if netboot == Netboot::Never { "" } else { ",bootindex=1" };
        server.add("-netdev", format!("tap,id=port{port},ifname=port{port},script=no,downscript=no"));
        server.add("-device", format!("virtio-net-pci,id=nic{port},netdev=port{port},mac={mac},romfile={boot}"));
    }

    /// Runs a script on an appliance whose configuration lets the operator in.
    #[track_caller]
    pub fn ssh(&self, host: &Login, script: &str) -> String {
        self.ssh_to(host.url.trim_start_matches("https://"), script)
    }

    /// Runs a script as root on any server that admits the operator's key.
    #[track_caller]
    pub fn ssh_to(&self, address: &str, script: &str) -> String {
        until("SSH listens", || std::net::TcpStream::connect((address, 22)).is_ok());
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "none", "-i", "ssh-key", "-oBatchMode=yes", "-oStrictHostKeyChecking=accept-new"]);
        ssh.args(["-oUserKnownHostsFile=known-hosts", &format!("root@{address}"), script]);
        succeeded(ssh.current_dir(self.root.path()).stdin(Stdio::null())).trim_end().into()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- mayfly pxe serve:\n{}", self.log("pxe"));
            self.root.disable_cleanup(std::env::var_os("MAYFLY_KEEP_LAB").is_some());
        }
    }
}
