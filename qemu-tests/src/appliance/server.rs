//! A server in QEMU: its parts, its power switch and its serial console.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use base64::prelude::*;

use crate::appliance::disk::Disk;
use crate::appliance::login::Login;
use crate::appliance::tools::{script, tool_file};
use crate::support::process::{Owned, succeeded};
use crate::support::text::last_lines;
use crate::support::wait::until;

/// Long enough for several boots under emulation, on a loaded machine.
const TIMEOUT: Duration = Duration::from_secs(20 * 60);

/// The emulated processor has all but what is slow to emulate: copying byte by byte, and five levels of page tables.
const EMULATED: &str = "max,-erms,-fsrm,-fsrs,-fzrm,-fsrc,-la57";

/// Once the console shows one of these, the boot will get no further.
const FATAL_MESSAGES: [&str; 5] =
    ["Kernel panic", "Mayfly cannot boot", "No bootable option", "UEFI Interactive Shell", "  State     failed\n"];

/// Whether this machine's own KVM can be expected to work.
pub fn has_kvm() -> bool {
    let flags = fs::read_to_string("/proc/cpuinfo").unwrap();
    flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().write(true).open("/dev/kvm").is_ok()
}

/// A server in QEMU. Changes to its parts take effect when it is next powered on.
pub struct Server {
    pub directory: PathBuf,
    pub disks: Vec<Disk>,
    /// More arguments for QEMU, such as network ports.
    pub arguments: Vec<String>,
    /// Whether the server's processor can run guests.
    pub virtualization: bool,
    pub processors: u32,
    pub memory_mb: u32,
    has_tpm: bool,
    is_secure: bool,
    qemu: Option<Owned>,
    tpm: Option<Owned>,
    /// How much of the console has been waited for.
    seen: usize,
}

impl Server {
    /// Makes `directory`, and a server that keeps its firmware's variables, its console's log and so on there.
    pub fn new(directory: PathBuf) -> Self {
        fs::create_dir(&directory).unwrap();
        fs::copy(tool_file("usr/share/OVMF/OVMF_VARS_4M.fd"), directory.join("variables")).unwrap();
        Self {
            directory,
            disks: Vec::new(),
            arguments: Vec::new(),
            virtualization: true,
            processors: 1,
            memory_mb: 4096,
            has_tpm: false,
            is_secure: false,
            qemu: None,
            tpm: None,
            seen: 0,
        }
    }

    /// Adds an option of QEMU, with its value.
    pub fn add(&mut self, option: &str, value: impl Into<String>) {
        self.arguments.extend([option.into(), value.into()]);
    }

    /// Hands over a configuration as a systemd credential.
    pub fn configure(&mut self, config: &str) {
        let credential = format!("io.systemd.credential.binary:mayfly.config={}", BASE64_STANDARD.encode(config));
        fs::write(self.directory.join("credential"), credential).unwrap();
    }

    /// Fits a new TPM, in place of any that it had.
    pub fn fit_tpm(&mut self) {
        if self.has_tpm {
            fs::remove_dir_all(self.directory.join("tpm")).unwrap();
        }
        fs::create_dir(self.directory.join("tpm")).unwrap();
        self.has_tpm = true;
    }

    /// Turns Secure Boot on, trusting this certificate and no other.
    pub fn enrol(&mut self, certificate: &Path) {
        fs::copy(certificate, self.directory.join("trusted.der")).unwrap();
        let mut enrol = script("image/tools/run");
        enrol.args(["virt-fw-vars", "--inplace", "variables", "--secure-boot"]).current_dir(&self.directory);
        for list in ["--set-pk", "--add-kek", "--add-db"] {
            enrol.args([list, "6d617966-6c79-4d61-9966-6c7974657374", "trusted.der"]);
        }
        succeeded(&mut enrol);
        self.is_secure = true;
    }

    pub fn power_on(&mut self) {
        assert!(self.qemu.is_none());
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.current_dir(&self.directory).args(["-nodefaults", "-display", "none", "-vga", "std"]);
        self.add_processors(&mut qemu);
        self.add_firmware(&mut qemu);
        qemu.args(["-m", &self.memory_mb.to_string()]);
        qemu.args(["-chardev", "socket,id=serial,path=serial,server=on,wait=off,logfile=console,logappend=on"]);
        qemu.args(["-serial", "chardev:serial", "-monitor", "unix:monitor,server=on,wait=off"]);
        // Without a source of randomness, the firmware skips the network.
        qemu.args(["-device", "virtio-rng-pci"]);

        if self.directory.join("credential").exists() {
            qemu.args(["-smbios", "type=11,path=credential"]);
        }
        if self.has_tpm {
            self.tpm = Some(self.start_tpm());
            qemu.args(["-chardev", "socket,id=tpm,path=tpm/socket", "-tpmdev", "emulator,id=tpm,chardev=tpm"]);
            qemu.args(["-device", "tpm-crb,tpmdev=tpm"]);
        }
        for (index, disk) in self.disks.iter().enumerate() {
            qemu.args(disk.qemu_arguments(index));
        }
        qemu.args(&self.arguments).stdin(Stdio::null());

        self.skip_console();
        self.qemu = Some(Owned::start(&mut qemu));
    }

    fn add_processors(&self, qemu: &mut Command) {
        if has_kvm() {
            let model = if self.virtualization { "host" } else { "host,-svm,-vmx" };
            qemu.args(["-accel", "kvm", "-cpu", model]);
        } else {
            let model = if self.virtualization { EMULATED.into() } else { format!("{EMULATED},-svm") };
            qemu.args(["-accel", "tcg", "-cpu", &model]);
        }
        qemu.args(["-smp", &self.processors.to_string()]);
    }

    /// Secure Boot needs another build of the firmware, and system management mode.
    fn add_firmware(&self, qemu: &mut Command) {
        let code = if self.is_secure { "OVMF_CODE_4M.secboot.fd" } else { "OVMF_CODE_4M.fd" };
        let code = tool_file("usr/share/OVMF").join(code);
        let smm = if self.is_secure { "on" } else { "off" };
        qemu.args(["-machine", &format!("q35,smm={smm}")]);
        qemu.args(["-global", &format!("driver=cfi.pflash01,property=secure,value={smm}")]);
        qemu.args(["-drive", &format!("if=pflash,format=raw,readonly=on,file={}", code.display())]);
        qemu.args(["-drive", "if=pflash,format=raw,file=variables"]);
    }

    fn start_tpm(&self) -> Owned {
        let state = self.directory.join("tpm");
        if state.join("socket").exists() {
            fs::remove_file(state.join("socket")).unwrap();
        }

        let mut swtpm = Command::new("swtpm");
        swtpm.args(["socket", "--tpm2", "--tpmstate", "dir=.", "--ctrl", "type=unixio,path=socket"]);
        let running = Owned::start(swtpm.current_dir(&state).stderr(Stdio::null()));
        until("the TPM listens", || state.join("socket").exists());
        running
    }

    /// Ends the server at once, as a loss of power would.
    pub fn power_cut(&mut self) {
        self.qemu = None;
        self.tpm = None;
    }

    pub fn pid(&self) -> u32 {
        self.qemu.as_ref().unwrap().0.id()
    }

    pub fn is_on(&mut self) -> bool {
        self.qemu.as_mut().is_some_and(|qemu| qemu.0.try_wait().unwrap().is_none())
    }

    /// All that the console has ever shown, up to its last whole line.
    pub fn console(&self) -> String {
        let bytes = fs::read(self.directory.join("console")).unwrap_or_default();
        let whole = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        String::from_utf8_lossy(&bytes[..whole]).replace('\r', "")
    }

    /// Makes later waits ignore what the console has shown so far.
    pub fn skip_console(&mut self) {
        self.seen = self.console().len();
    }

    /// Waits for the next place at which the console shows `wanted`, and gives the rest of that line.
    pub fn try_expect(&mut self, wanted: &str) -> Result<String> {
        let began = Instant::now();
        loop {
            let console = self.console();
            let unseen = &console[self.seen..];
            if let Some(at) = unseen.find(wanted) {
                self.seen += at + wanted.len();
                return Ok(console[self.seen..].lines().next().unwrap_or_default().trim().into());
            }
            for end in FATAL_MESSAGES {
                ensure!(!unseen.contains(end), "the console shows {end:?} instead of {wanted:?}");
            }
            ensure!(self.is_on(), "QEMU has ended");
            if began.elapsed() > TIMEOUT {
                bail!("the console does not show {wanted:?}");
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    #[track_caller]
    pub fn expect(&mut self, wanted: &str) -> String {
        self.try_expect(wanted).unwrap()
    }

    /// Waits for the next value that the console's page shows under this name.
    #[track_caller]
    pub fn fact(&mut self, name: &str) -> String {
        self.expect(&format!("  {name:<10}"))
    }

    /// Waits until the host has come as far as it can, which without virtualization is to have an API.
    pub fn try_login(&mut self, key: &str) -> Result<Login> {
        let began = Instant::now();
        loop {
            match self.try_expect("  State     ")?.as_str() {
                "ready" => break,
                "failed: no sandbox can run" if !self.virtualization => break,
                state if state.starts_with("locked") => bail!("it is {state}"),
                state if state.starts_with("failed") => bail!("{state}: {}", self.try_expect("  Problem   ")?),
                state => ensure!(began.elapsed() < TIMEOUT, "it is still {state}"),
            }
        }
        let url = format!("https:{}", self.try_expect("  API       https:")?);
        let fingerprint = self.try_expect("  TLS       ")?;
        Ok(Login { url, key: key.into(), fingerprint, home: self.directory.clone() })
    }

    #[track_caller]
    pub fn login(&mut self, key: &str) -> Login {
        self.try_login(key).unwrap()
    }

    fn send(&self, socket: &str, line: &str) {
        let mut stream = UnixStream::connect(self.directory.join(socket)).unwrap();
        writeln!(stream, "{line}").unwrap();
        // QEMU drops what it has not passed on when the connection closes.
        stream.set_read_timeout(Some(Duration::from_secs(2))).unwrap();
        let is_still_open = std::io::copy(&mut stream, &mut std::io::sink()).is_err();
        assert!(is_still_open || socket == "monitor");
    }

    /// Types a line on the serial console.
    pub fn type_line(&mut self, line: &str) {
        self.skip_console();
        self.send("serial", line);
    }

    /// Sends a command to QEMU's monitor, such as `system_powerdown`.
    pub fn monitor(&self, command: &str) {
        self.send("monitor", command);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let console = self.console().replace('\x1b', "");
            let lines = console.lines().filter(|line| !line.trim().is_empty());
            eprintln!("--- {:?} ends:\n{}", self.directory, last_lines(lines, 40));
        }
    }
}
