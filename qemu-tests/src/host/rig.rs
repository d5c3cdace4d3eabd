//! A supervisor on a host of its own.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde_json::json;

use crate::client::api::{Api, URL};
use crate::client::sandbox::Sandbox;
use crate::host::cgroups;
use crate::host::namespaced::NamespacedProcess;
use crate::skip::given;
use crate::support::process::{program, succeeded};
use crate::support::text::last_lines;
use crate::support::wait::{eventually, until};

/// Where rigs keep their files: on disk, and where any user can get to them, since it is for the product to keep others out.
pub const SCRATCH: &str = "/var/tmp";
/// The name server of a rig's internet. The range is set aside for documentation, and the product treats it as public.
pub const NAME_SERVER: &str = "203.0.113.53";

/// A host for one supervisor: network, process and mount namespaces, and a data directory.
pub struct Rig {
    /// The supervisor's data directory.
    pub data: PathBuf,
    /// A directory for the test's own files.
    pub scratch: PathBuf,
    /// The flags that the supervisor is given at each start. They override the rig's own.
    pub flags: Vec<String>,
    /// The certificate authority that clients trust, in PEM. Set it if the flags turn TLS on.
    pub authority: Option<Vec<u8>>,
    /// The directory from which to run `mayflyd` and `mayfly`, in place of the workspace's build.
    pub programs: Option<PathBuf>,
    /// The admin key of the fleet whose control planes serve at [`URL`], if the supervisor is behind one.
    pub(crate) fleet_key: Option<String>,
    /// The flags with which it joins that fleet. A test may replace `flags`, and these stay.
    pub(crate) fleet_flags: Vec<String>,
    /// What must run for as long as the rig does.
    pub(crate) companions: Vec<Box<dyn Send + Sync>>,
    init: Option<NamespacedProcess>,
    supervisor: Option<NamespacedProcess>,
    api: Option<Api>,
    root: tempfile::TempDir,
}

impl Rig {
    /// Moves the calling thread into a new network namespace. The data directory is empty, and no supervisor is started.
    pub fn empty(flags: &[&str]) -> Self {
        unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root: run them through ./dev");
        succeeded(Command::new("ip").args(["link", "set", "lo", "up"]));

        let root = tempfile::Builder::new().prefix("mayfly-rig.").tempdir_in(SCRATCH).unwrap();
        for name in ["data", "scratch", "failpoints"] {
            fs::create_dir(root.path().join(name)).unwrap();
        }
        fs::set_permissions(root.path(), fs::Permissions::from_mode(0o755)).unwrap();

        let mut rig = Self {
            data: root.path().join("data"),
            scratch: root.path().join("scratch"),
            flags: flags.iter().map(|flag| flag.to_string()).collect(),
            authority: None,
            programs: None,
            fleet_key: None,
            fleet_flags: Vec::new(),
            companions: Vec::new(),
            init: None,
            supervisor: None,
            api: None,
            root,
        };
        rig.boot();
        rig
    }

    /// Makes the process and mount namespaces. Their init reaps by ignoring SIGCHLD, and exits when this process does.
    fn boot(&mut self) {
        let mut command = Command::new("unshare");
        command.args(["--pid", "--fork", "--mount-proc", "env", "--ignore-signal=CHLD", "cat"]);
        let init = NamespacedProcess::start(command.stdin(Stdio::piped()).stderr(Stdio::null()));
        let name = format!("/proc/{}/comm", init.pid());
        until("the rig's init runs", || fs::read_to_string(&name).unwrap() == "cat\n");
        self.init = Some(init);
    }

    pub(crate) fn init_pid(&self) -> Pid {
        self.init.as_ref().unwrap().pid()
    }

    /// Does some work in the rig's network namespace, whichever one the calling thread is in.
    pub fn in_its_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/proc/{}/ns/net", self.init_pid())).unwrap();
        let enter_and_work = || {
            setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter_and_work).join().unwrap())
    }

    /// A command on the rig's host.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--pid", "--mount", "--net", "--target", &self.init_pid().to_string(), "--"]).arg(program);
        command
    }

    /// Runs a script on the rig's host, and gives its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        succeeded(self.command("bash").args(["-euo", "pipefail", "-c", script]))
    }

    fn program(&self, name: &str) -> PathBuf {
        self.programs.as_ref().map_or_else(|| program(name), |directory| directory.join(name))
    }

    /// The directory in which a file with a step's name holds the order for that step.
    pub fn failpoints(&self) -> PathBuf {
        self.root.path().join("failpoints")
    }

    fn has_flag(&self, name: &str) -> bool {
        self.flags.iter().any(|flag| flag == name)
    }

    /// Where a path of the rig's host is, seen from outside.
    pub fn path(&self, inside: impl AsRef<Path>) -> PathBuf {
        format!("/proc/{}/root{}", self.init_pid(), inside.as_ref().display()).into()
    }

    /// Gives a directory of guest files that has one template, `base`, with this root.
    pub fn guest_dir_with(&self, root: &Path) -> String {
        let directory = self.root.path().join("guest");
        if !directory.exists() {
            fs::create_dir(&directory).unwrap();
            for name in ["kernel", "initramfs"] {
                symlink(program("guest").join(name), directory.join(name)).unwrap();
            }
            symlink(root, directory.join("base.erofs")).unwrap();
        }
        directory.to_str().unwrap().into()
    }

    /// Gives the supervisor the templates `base` and `postgresql` alone, so that it can have pools and bake no others.
    pub fn keep_only_databases_template(&mut self) {
        let directory = self.guest_dir_with(&program("guest").join("base.erofs"));
        symlink(program("guest").join("postgresql.erofs"), Path::new(&directory).join("postgresql.erofs")).unwrap();
        self.flags.extend(["--guest-dir".into(), directory]);
    }

    pub fn supervisor_command(&self) -> Command {
        self.mayflyd("serve")
    }

    /// A command of `mayflyd` that takes the supervisor's settings, such as `serve` or `dispose`.
    pub fn mayflyd(&self, action: &str) -> Command {
        let mut command = self.command(self.program("mayflyd"));
        command.arg(action).args(&self.flags).args(&self.fleet_flags).arg("--data-dir").arg(&self.data);
        command.env("MAYFLY_FAILPOINTS", self.failpoints()).env_remove("JOURNAL_STREAM").env_remove("NOTIFY_SOCKET");
        // The supervisor must never use this machine's own name servers.
        if !self.has_flag("--dns") {
            command.args(["--dns", NAME_SERVER]);
        }
        // Most tests count machines.
        if !self.has_flag("--pool") {
            command.args(["--pool", "off"]);
        } else if !self.has_flag("--guest-dir") {
            // A supervisor with pools bakes every template that it has, which takes minutes.
            command.arg("--guest-dir").arg(self.guest_dir_with(&program("guest").join("base.erofs")));
        }
        command
    }

    /// Starts the supervisor, and tells whether it became ready rather than exit.
    pub fn try_serve(&mut self) -> bool {
        self.try_serve_by(self.supervisor_command())
    }

    /// Starts any command of the rig's host that serves from `data`, and tells whether it became ready rather than exit.
    pub fn try_serve_by(&mut self, mut command: Command) -> bool {
        assert!(self.supervisor.is_none());
        let seen = self.log().len();
        let log = File::options().create(true).append(true).open(self.root.path().join("log")).unwrap();
        let mut supervisor = NamespacedProcess::start(command.stdin(Stdio::null()).stderr(log));

        let is_ready = eventually("the supervisor is ready", || {
            if supervisor.has_ended() {
                return Ok(false);
            }
            if self.log()[seen..].contains("ready on http") { Ok(true) } else { Err("it is not") }
        });
        if is_ready {
            let key = fs::read_to_string(self.path(self.data.join("admin.key"))).unwrap();
            self.use_key(self.fleet_key.clone().as_deref().unwrap_or(key.trim()));
            self.supervisor = Some(supervisor);
        }
        is_ready
    }

    #[track_caller]
    pub fn serve(&mut self) {
        assert!(self.try_serve(), "the supervisor exited");
    }

    /// Has [`Self::api`] use this key, for a server that is not the rig's own supervisor.
    pub fn use_key(&mut self, key: &str) {
        self.api = Some(self.api_with(key));
    }

    /// A client with another key.
    pub fn api_with(&self, key: &str) -> Api {
        Api::new(key, self.authority.as_deref())
    }

    /// A client with the admin key.
    pub fn api(&self) -> Api {
        self.api.clone().unwrap()
    }

    /// Creates an organization, and gives a client with its admin's key.
    pub fn new_org(&self, name: &str) -> Api {
        self.api().post("/v1/orgs", json!({"name": name})).expect(201);
        let key = self.api().post("/v1/keys", json!({"org": name, "role": "admin"})).expect(201);
        self.api_with(key["key"].as_str().unwrap())
    }

    /// Creates a sandbox with the default settings.
    pub fn create(&self) -> Sandbox {
        self.api().create(json!({}))
    }

    /// Ends the supervisor by SIGKILL.
    pub fn kill(&mut self) {
        self.supervisor.take().unwrap().end(Signal::SIGKILL);
    }

    /// Ends the supervisor by SIGTERM, and checks that it exits with success.
    #[track_caller]
    pub fn stop(&mut self) {
        let status = self.supervisor.take().unwrap().end(Signal::SIGTERM);
        assert!(status.success());
    }

    /// Waits for a supervisor that was told to crash, and starts another.
    #[track_caller]
    pub fn revive(&mut self) {
        until("the supervisor has died", || self.has_died());
        self.kill();
        self.serve();
    }

    pub fn has_died(&mut self) -> bool {
        self.supervisor.as_mut().unwrap().has_ended()
    }

    /// Everything that runs dies, cgroups vanish, and the host gets a new boot id. The supervisor is left stopped.
    pub fn reboot(&mut self) {
        self.power_off();
        self.boot();
        let boot_id = self.root.path().join("boot_id");
        fs::write(&boot_id, fs::read("/proc/sys/kernel/random/uuid").unwrap()).unwrap();
        self.sh(&format!("mount --bind {boot_id:?} /proc/sys/kernel/random/boot_id && nft flush ruleset"));
    }

    fn power_off(&mut self) {
        let instance = fs::read_to_string(self.path(self.data.join("instance")));
        for process in [self.supervisor.take(), self.init.take()].into_iter().flatten() {
            process.end(Signal::SIGKILL);
        }

        let Ok(instance) = instance else { return };
        for cgroup in cgroups::of_instance(instance.trim()) {
            eventually("the rig's cgroup is removed", || fs::remove_dir(&cgroup));
        }
    }

    /// The supervisor's directory in this machine's /proc.
    pub fn proc(&self) -> PathBuf {
        format!("/proc/{}", self.supervisor.as_ref().unwrap().pid()).into()
    }

    /// A figure of the supervisor's, such as `VmRSS` or its peak, `VmHWM`.
    pub fn memory_mib(&self, figure: &str) -> f64 {
        let status = fs::read_to_string(self.proc().join("status")).unwrap();
        let line = status.lines().find(|line| line.starts_with(figure)).unwrap();
        let kib: f64 = line.split_whitespace().nth(1).unwrap().parse().unwrap();
        kib / 1024.0
    }

    /// The id in the names of the supervisor's resources.
    pub fn instance(&self) -> String {
        fs::read_to_string(self.path(self.data.join("instance"))).unwrap().trim().into()
    }

    /// The cgroups of the supervisor with this instance id, which may have no data directory any more.
    pub fn cgroups_of(instance: &str) -> Vec<PathBuf> {
        cgroups::of_instance(instance)
    }

    /// All that the rig's supervisors have logged.
    pub fn log(&self) -> String {
        fs::read_to_string(self.root.path().join("log")).unwrap_or_default()
    }

    /// Makes the supervisor `fail`, `stall` or `crash` at a step.
    pub fn arm(&self, step: &str, action: &str) {
        let partial = self.root.path().join("order");
        fs::write(&partial, action).unwrap();
        fs::rename(partial, self.failpoints().join(step)).unwrap();
    }

    pub fn disarm(&self, step: &str) {
        fs::remove_file(self.failpoints().join(step)).unwrap();
    }

    /// Every step that the supervisor has come to, in order.
    pub fn steps(&self) -> Vec<String> {
        let trace = fs::read_to_string(self.failpoints().join("trace")).unwrap_or_default();
        trace.lines().map(str::to_owned).collect()
    }

    /// The CLI, pointed at this rig.
    pub fn cli(&self, arguments: &[&str]) -> Command {
        self.cli_from(&self.program("mayfly"), arguments)
    }

    /// Another build of the CLI, pointed at this rig.
    pub fn cli_from(&self, program: &Path, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().env("HOME", &self.scratch).current_dir(&self.scratch).stdin(Stdio::null());
        command.env("MAYFLY_URL", URL).env("MAYFLY_API_KEY", self.api().key);
        command
    }

    /// Makes ca.pem, and cert.pem with key.pem for the rig's host and web.test, in the scratch directory.
    pub fn make_certificates(&self) -> [String; 3] {
        self.sh(&format!(
            "cd {:?}; new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
         $new -subj /CN=authority -keyout ca.key -out ca.pem
         $new -subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
           -addext basicConstraints=CA:FALSE \
           -addext subjectAltName=IP:127.0.0.1,IP:203.0.113.1,IP:203.0.113.80,DNS:*.web.test",
            self.scratch
        ));
        ["ca.pem", "cert.pem", "key.pem"].map(|name| self.scratch.join(name).to_str().unwrap().into())
    }

    /// Python with the test requirements, or `None` after saying that the test is skipped.
    pub fn python(&self) -> Option<Command> {
        let mut command = Command::new(given("MAYFLY_TEST_PYTHON")?);
        command.env_clear().env("HOME", &self.scratch).current_dir(&self.scratch);
        Some(command)
    }

    /// Checks that the product's own audit finds nothing.
    #[track_caller]
    pub fn assert_clean(&self) {
        let audit = self.api().get("/v1/audit").expect(200);
        assert_eq!(audit["clean"], true, "{audit:#}");
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the supervisor's log ends:\n{}", last_lines(self.log().lines(), 40));
        }
        self.companions.clear();
        self.power_off();
    }
}
