//! A supervisor on a host of its own.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::{Api, census, eventually, succeeded, until};

pub const URL: &str = "http://127.0.0.1:7878";
/// On disk, and where any user can get to it: it is for the product to keep others out.
const SCRATCH: &str = "/var/tmp";

/// One of the workspace's programs, of the same profile as the caller.
pub fn program(name: &str) -> PathBuf {
    let own = std::env::current_exe().unwrap();
    let found = own.ancestors().skip(1).take(2).map(|directory| directory.join(name)).find(|path| path.exists());
    found.unwrap_or_else(|| panic!("{name} has not been built: run this through ./dev"))
}

/// A process that was started through a helper, which forked it into the rig's process namespace.
struct Inside {
    helper: Child,
    pid: Option<Pid>,
}

impl Inside {
    fn start(command: &mut Command) -> Self {
        let mut helper = command.spawn().unwrap();
        let children = format!("/proc/{0}/task/{0}/children", helper.id());
        let pid = eventually("the helper has forked", || match helper.try_wait().unwrap() {
            Some(_) => Ok(None),
            None => {
                fs::read_to_string(&children).unwrap_or_default().trim().parse().map(|pid| Some(Pid::from_raw(pid)))
            }
        });
        Self { helper, pid }
    }

    fn end(mut self, signal: Signal) -> std::process::ExitStatus {
        if let (None, Some(pid)) = (self.helper.try_wait().unwrap(), self.pid) {
            assert!(matches!(kill(pid, signal), Ok(()) | Err(nix::errno::Errno::ESRCH)));
        }
        self.helper.wait().unwrap()
    }
}

pub struct Rig {
    pub data: PathBuf,
    /// For the test's own files.
    pub scratch: PathBuf,
    /// Given to the supervisor at each start, over the rig's own.
    pub flags: Vec<String>,
    /// In PEM. Set it if the flags turn TLS on.
    pub authority: Option<Vec<u8>>,
    init: Option<Inside>,
    supervisor: Option<Inside>,
    api: Option<Api>,
    root: tempfile::TempDir,
}

impl Rig {
    /// A ready supervisor that has `base` baked already.
    pub fn start(flags: &[&str]) -> Self {
        let mut rig = Self::seeded(flags);
        rig.serve();
        rig
    }

    /// The same, not started yet.
    pub fn seeded(flags: &[&str]) -> Self {
        let guard = File::create(Path::new(SCRATCH).join("mayfly-seed.lock")).unwrap();
        guard.lock().unwrap();
        let seed = seed();
        let rig = Self::empty(flags);
        // The store's files never change, so they can be shared.
        rig.outside("cp", &["-al", seed.join("store").to_str().unwrap(), rig.data.to_str().unwrap()]);
        for name in ["admin.key", "master.key", "ledger.db", "ledger.db-wal"] {
            fs::copy(seed.join(name), rig.data.join(name)).unwrap();
        }
        rig
    }

    /// Moves the calling thread into a new network namespace. The data directory is empty, and nothing is started.
    pub fn empty(flags: &[&str]) -> Self {
        unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root: run them through ./dev");
        let root = tempfile::Builder::new().prefix("mayfly-rig.").tempdir_in(SCRATCH).unwrap();
        let [data, scratch, _] = ["data", "scratch", "failpoints"].map(|name| {
            let path = root.path().join(name);
            fs::create_dir(&path).unwrap();
            path
        });
        fs::set_permissions(root.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let flags = flags.iter().map(|flag| flag.to_string()).collect();
        let mut rig = Self { data, scratch, flags, authority: None, init: None, supervisor: None, api: None, root };
        rig.outside("ip", &["link", "set", "lo", "up"]);
        rig.boot();
        rig
    }

    /// The namespace's init reaps by ignoring SIGCHLD, and exits when this process does.
    fn boot(&mut self) {
        let mut command = Command::new("unshare");
        command.args(["--pid", "--fork", "--mount-proc", "env", "--ignore-signal=CHLD", "cat"]);
        let init = Inside::start(command.stdin(Stdio::piped()).stderr(Stdio::null()));
        let name = format!("/proc/{}/comm", init.pid.unwrap());
        until("the rig's init runs", || fs::read_to_string(&name).unwrap() == "cat\n");
        self.init = Some(init);
    }

    fn init_pid(&self) -> Pid {
        self.init.as_ref().unwrap().pid.unwrap()
    }

    /// A command on the rig's host.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--pid", "--mount", "--net", "--target", &self.init_pid().to_string(), "--"]).arg(program);
        command
    }

    /// Runs a script on the rig's host, and gives its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        succeeded(self.command("bash").args(["-euo", "pipefail", "-c", script]))
    }

    fn outside(&self, program: &str, arguments: &[&str]) {
        succeeded(Command::new(program).args(arguments));
    }

    /// Where a path of the rig's host is, seen from outside.
    pub fn path(&self, inside: impl AsRef<Path>) -> PathBuf {
        format!("/proc/{}/root{}", self.init_pid(), inside.as_ref().display()).into()
    }

    pub fn supervisor_command(&self) -> Command {
        self.mayflyd("serve")
    }

    /// One of the commands that take the supervisor's settings.
    pub fn mayflyd(&self, action: &str) -> Command {
        let mut command = self.command(program("mayflyd"));
        command.arg(action).args(&self.flags).env("MAYFLY_FAILPOINTS", self.root.path().join("failpoints"));
        command.env_remove("JOURNAL_STREAM").env_remove("NOTIFY_SOCKET").arg("--data-dir").arg(&self.data);
        // Never this machine's own name servers.
        if !self.flags.iter().any(|flag| flag == "--dns") {
            command.args(["--dns", crate::Internet::DNS]);
        }
        // Most tests count machines.
        if !self.flags.iter().any(|flag| flag == "--pool") {
            command.args(["--pool", "off"]);
        }
        command
    }

    /// Starts the supervisor, and tells whether it became ready rather than exit.
    pub fn try_serve(&mut self) -> bool {
        self.try_serve_by(self.supervisor_command())
    }

    /// The same with any command of the rig's host that serves from `data`.
    pub fn try_serve_by(&mut self, mut command: Command) -> bool {
        assert!(self.supervisor.is_none());
        let seen = self.log().len();
        let log = File::options().create(true).append(true).open(self.root.path().join("log")).unwrap();
        let mut supervisor = Inside::start(command.stdin(Stdio::null()).stderr(log));
        let is_ready = eventually("the supervisor is ready", || match supervisor.helper.try_wait().unwrap() {
            Some(_) => Ok(false),
            None => self.log()[seen..].contains("ready on http").then_some(true).ok_or("it is not"),
        });
        if is_ready {
            self.api = Some(self.api_with(fs::read_to_string(self.path(self.data.join("admin.key"))).unwrap().trim()));
            self.supervisor = Some(supervisor);
        }
        is_ready
    }

    #[track_caller]
    pub fn serve(&mut self) {
        assert!(self.try_serve(), "the supervisor exited");
    }

    /// A client with another key.
    pub fn api_with(&self, key: &str) -> Api {
        Api::new(key, self.authority.as_deref())
    }

    pub fn api(&self) -> Api {
        self.api.clone().unwrap()
    }

    pub fn create(&self) -> crate::Sandbox {
        self.api().create(json!({}))
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.supervisor.take().unwrap().end(Signal::SIGKILL);
    }

    #[track_caller]
    pub fn stop(&mut self) {
        assert!(self.supervisor.take().unwrap().end(Signal::SIGTERM).success());
    }

    /// Waits for a supervisor that was told to crash, and starts another.
    #[track_caller]
    pub fn revive(&mut self) {
        until("the supervisor has died", || self.has_died());
        self.kill();
        self.serve();
    }

    pub fn has_died(&mut self) -> bool {
        self.supervisor.as_mut().unwrap().helper.try_wait().unwrap().is_some()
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
        self.supervisor.take().map(|supervisor| supervisor.end(Signal::SIGKILL));
        self.init.take().map(|init| init.end(Signal::SIGKILL));
        for cgroup in instance.iter().flat_map(|instance| census::cgroups(instance.trim())) {
            eventually("the rig's cgroup is removed", || fs::remove_dir(&cgroup));
        }
    }

    /// The supervisor's directory in this machine's /proc.
    pub fn proc(&self) -> PathBuf {
        format!("/proc/{}", self.supervisor.as_ref().unwrap().pid.unwrap()).into()
    }

    /// A figure of the supervisor's, such as `VmRSS` or its peak, `VmHWM`.
    pub fn memory_mib(&self, figure: &str) -> f64 {
        let status = fs::read_to_string(self.proc().join("status")).unwrap();
        let line = status.lines().find(|line| line.starts_with(figure)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    pub fn instance(&self) -> String {
        fs::read_to_string(self.path(self.data.join("instance"))).unwrap().trim().into()
    }

    /// This needs no data directory.
    pub fn cgroups_of(instance: &str) -> Vec<PathBuf> {
        census::cgroups(instance)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.root.path().join("log")).unwrap_or_default()
    }

    /// Makes the supervisor `fail`, `stall` or `crash` at a step.
    pub fn arm(&self, step: &str, action: &str) {
        let partial = self.root.path().join("order");
        fs::write(&partial, action).unwrap();
        fs::rename(partial, self.root.path().join("failpoints").join(step)).unwrap();
    }

    pub fn disarm(&self, step: &str) {
        fs::remove_file(self.root.path().join("failpoints").join(step)).unwrap();
    }

    /// Every step that the supervisor has come to, in order.
    pub fn steps(&self) -> Vec<String> {
        let trace = fs::read_to_string(self.root.path().join("failpoints/trace")).unwrap_or_default();
        trace.lines().map(str::to_owned).collect()
    }

    /// The CLI, pointed at this rig.
    pub fn cli(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(program("mayfly"));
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
        let mut command = Command::new(crate::given("MAYFLY_TEST_PYTHON")?);
        command.env_clear().env("HOME", &self.scratch).current_dir(&self.scratch);
        Some(command)
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        let audit = self.api().get("/v1/audit").expect(200);
        assert_eq!(audit["clean"], true, "{audit:#}");
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- the supervisor's log ends:\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
        }
        self.power_off();
    }
}

/// A stopped supervisor's data directory with one bake in it, made once for each build.
fn seed() -> PathBuf {
    let built = ["mayflyd", "guest/initramfs"].map(|name| fs::metadata(program(name)).unwrap().mtime());
    let seed = Path::new(SCRATCH).join("mayfly-seed");
    let stamp = format!("{:?} {built:?}", program("mayflyd"));
    if fs::read_to_string(seed.join("stamp")).is_ok_and(|found| found == stamp) {
        return seed;
    }
    let mut rig = Rig::empty(&[]);
    rig.serve();
    let sandbox = rig.create();
    sandbox.destroy();
    rig.stop();
    let ledger = rusqlite::Connection::open(rig.data.join("ledger.db")).unwrap();
    ledger.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).unwrap();
    ledger
        .execute_batch("DELETE FROM resources; DELETE FROM sandboxes; DELETE FROM usage; DELETE FROM events")
        .unwrap();
    drop(ledger);
    if seed.exists() {
        fs::remove_dir_all(&seed).unwrap();
    }
    fs::write(rig.data.join("stamp"), stamp).unwrap();
    fs::rename(&rig.data, &seed).unwrap();
    seed
}
