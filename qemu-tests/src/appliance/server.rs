//! A server in QEMU: its parts, its power switch and its serial console.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use base64::prelude::*;

use super::{Disk, Login, Owned, script, tool_file};
use crate::{succeeded, until};

/// For several boots under emulation, on a loaded machine.
const TIMEOUT: Duration = Duration::from_secs(20 * 60);

/// Less what is slow to emulate: copying byte by byte, and five levels of page tables.
const EMULATED: &str = "max,-erms,-fsrm,-fsrs,-fzrm,-fsrc,-la57";

/// Whether this machine's own KVM can be expected to work.
pub fn has_kvm() -> bool {
    let flags = fs::read_to_string("/proc/cpuinfo").unwrap();
    flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().write(true).open("/dev/kvm").is_ok()
}

pub struct Server {
    pub directory: PathBuf,
    pub disks: Vec<Disk>,
    /// More for QEMU, such as network ports.
    pub arguments: Vec<String>,
    /// Whether its processor can run guests.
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
    /// Its firmware's variables, its console's log and so on go in `directory`, which is made.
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
        if std::mem::replace(&mut self.has_tpm, true) {
            fs::remove_dir_all(self.directory.join("tpm")).unwrap();
        }
        fs::create_dir(self.directory.join("tpm")).unwrap();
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
        let (accelerator, processor) = match (has_kvm(), self.virtualization) {
            (true, true) => ("kvm", "host".into()),
            (true, false) => ("kvm", "host,-svm,-vmx".into()),

            (false, true) => ("tcg", EMULATED.into()),
            (false, false) => ("tcg", format!("{EMULATED},-svm")),
        };
        let (code, smm) = if self.is_secure { ("OVMF_CODE_4M.secboot.fd", "on") } else { ("OVMF_CODE_4M.fd", "off") };
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.current_dir(&self.directory).args(["-nodefaults", "-display", "none", "-vga", "std"]);
        qemu.args(["-machine", &format!("q35,smm={smm}"), "-accel", accelerator, "-cpu", &processor]);
        qemu.args(["-smp", &self.processors.to_string(), "-m", &self.memory_mb.to_string()]);
        qemu.args(["-global", &format!("driver=cfi.pflash01,property=secure,value={smm}")]);
        qemu.args([
            "-drive",
            &format!("if=pflash,format=raw,readonly=on,file={}", tool_file("usr/share/OVMF").join(code).display()),
        ]);
        qemu.args(["-drive", "if=pflash,format=raw,file=variables"]);
        qemu.args(["-chardev", "socket,id=serial,path=serial,server=on,wait=off,logfile=console,logappend=on"]);
        // Without a source of randomness, the firmware skips the network.
        qemu.args([
            "-serial",
            "chardev:serial",
            "-device",
            "virtio-rng-pci",
            "-monitor",
            "unix:monitor,server=on,wait=off",
        ]);
        if self.directory.join("credential").exists() {
            qemu.args(["-smbios", "type=11,path=credential"]);
        }
        if self.has_tpm {
            self.tpm = Some(self.start_tpm());
            qemu.args(["-chardev", "socket,id=tpm,path=tpm/socket", "-tpmdev", "emulator,id=tpm,chardev=tpm"]);
            qemu.args(["-device", "tpm-crb,tpmdev=tpm"]);
        }
        qemu.args(self.disks.iter().enumerate().flat_map(|(index, disk)| disk.qemu_arguments(index)));
        self.skip_console();
        self.qemu = Some(Owned::start(qemu.args(&self.arguments).stdin(Stdio::null())));
    }

    fn start_tpm(&self) -> Owned {
        let state = self.directory.join("tpm");
        let mut swtpm = Command::new("swtpm");
        if state.join("socket").exists() {
            fs::remove_file(state.join("socket")).unwrap();
        }
        swtpm.args(["socket", "--tpm2", "--tpmstate", "dir=.", "--ctrl", "type=unixio,path=socket"]);
        let running = Owned::start(swtpm.current_dir(&state).stderr(Stdio::null()));
        until("the TPM listens", || state.join("socket").exists());
        running
    }

    /// Pulls the plug.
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

    /// What the console has shown so far satisfies no later wait.
    pub fn skip_console(&mut self) {
        self.seen = self.console().len();
    }

    /// Waits for the next place at which the console shows `wanted`, and gives the rest of that line.
    pub fn try_expect(&mut self, wanted: &str) -> Result<String> {
        let began = Instant::now();
        loop {
            let console = self.console();
            let news = &console[self.seen..];
            if let Some(at) = news.find(wanted) {
                self.seen += at + wanted.len();
                return Ok(console[self.seen..].lines().next().unwrap_or_default().trim().into());
            }
            for end in [
                "Kernel panic",
                "Mayfly cannot boot",
                "No bootable option",
                "UEFI Interactive Shell",
                "  State     failed\n",
            ] {
                ensure!(!news.contains(end), "the console shows {end:?} instead of {wanted:?}");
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

    /// The next value that the console's page shows under this name.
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
        Ok(Login { url, key: key.into(), fingerprint: self.try_expect("  TLS       ")?, home: self.directory.clone() })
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
        assert!(std::io::copy(&mut stream, &mut std::io::sink()).is_err() || socket == "monitor");
    }

    pub fn type_line(&mut self, line: &str) {
        self.skip_console();
        self.send("serial", line);
    }

    /// A command of QEMU's monitor, such as `system_powerdown`.
    pub fn monitor(&self, command: &str) {
        self.send("monitor", command);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let console = self.console().replace('\x1b', "");
            let lines: Vec<_> = console.lines().filter(|line| !line.trim().is_empty()).collect();
            eprintln!("--- {:?} ends:\n{}", self.directory, lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}
