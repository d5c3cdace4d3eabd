//! All of a fleet but its hosts, in the network namespace of the calling thread.

use std::fs::{self, File};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::client::api::{Api, URL};
use crate::services::bucket::Bucket;
use crate::services::postgres::Postgres;
use crate::skip::given;
use crate::support::process::{Owned, program, succeeded};
use crate::support::text::last_lines;
use crate::support::wait::{eventually, until};

pub const POSTGRES_URL: &str = "postgresql://mayfly@127.0.0.1:5432/postgres";
/// Where HAProxy takes hosts' connections, on every address of the namespace.
pub const JOIN_PORT: u16 = 7880;
const CONTROL_PLANES: usize = 2;

pub struct Centre {
    pub bucket: Bucket,
    pub postgres: Postgres,
    /// The fleet's first admin key.
    pub key: String,
    directory: PathBuf,
    address: &'static str,
    flags: Vec<String>,
    control_planes: Vec<Option<Owned>>,
    server: Option<Owned>,
    balancer: Option<Owned>,
}

fn port_for_clients(number: usize) -> usize {
    7901 + number
}

fn port_for_hosts(number: usize) -> usize {
    7911 + number
}

impl Centre {
    /// Starts everything, or gives `None` after saying that the test is skipped. `flags` go to the control planes.
    ///
    /// Clients are served at [`URL`], and on `also_on` if that is given. Hosts reach this namespace at `address`.
    pub fn start(
        directory: &Path,
        address: &'static str,
        flags: &[String],
        also_on: Option<TcpListener>,
    ) -> Option<Self> {
        let postgres = Postgres::find()?;
        let haproxy = given("MAYFLY_TEST_HAPROXY")?;
        let directory = directory.join("centre");
        fs::create_dir(&directory).unwrap();
        let bucket = Bucket::start(&directory)?;
        let mut centre = Self {
            bucket,
            postgres,
            key: String::new(),
            directory,
            address,
            flags: flags.into(),
            control_planes: Vec::from_iter((0..CONTROL_PLANES).map(|_| None)),
            server: None,
            balancer: None,
        };

        succeeded(centre.as_other_user("initdb").args([
            "--username=mayfly",
            "--auth=trust",
            "--encoding=UTF8",
            "--no-sync",
        ]));
        fs::write(centre.directory.join("postgres/pg_hba.conf"), "host all all samenet trust\n").unwrap();
        centre.start_postgres();
        for number in 0..CONTROL_PLANES {
            centre.start_control_plane(number);
        }
        centre.key = fs::read_to_string(centre.directory.join("control-0/admin.key")).unwrap().trim().into();
        centre.balancer = Some(centre.start_balancer(&haproxy, also_on));
        Some(centre)
    }

    fn log_file(&self, name: &str) -> File {
        File::options().create(true).append(true).open(self.directory.join(format!("{name}.log"))).unwrap()
    }

    fn log(&self, name: &str) -> String {
        fs::read_to_string(self.directory.join(format!("{name}.log"))).unwrap_or_default()
    }

    /// PostgreSQL refuses to run as root, so a user namespace gives root another number.
    fn as_other_user(&self, name: &str) -> Command {
        let mut command = Command::new("unshare");
        command.args(["--user", "--map-user=65534", "--map-group=65534"]).arg(self.postgres.0.join(name));
        command.arg("-D").arg(self.directory.join("postgres")).env_clear().env("PATH", "/usr/bin:/bin");
        command
    }

    pub fn start_postgres(&mut self) {
        let mut command = self.as_other_user("postgres");
        command.args(["-h", "*", "-k", ""]).stderr(self.log_file("postgres"));
        self.server = Some(Owned::start(&mut command));
        eventually("PostgreSQL answers", || self.postgres.try_sql(POSTGRES_URL, "SELECT 1"));
    }

    /// Stops PostgreSQL as a crash would, so that its next start must recover.
    pub fn stop_postgres(&mut self) {
        let Some(mut server) = self.server.take() else { return };
        let pid = nix::unistd::Pid::from_raw(server.0.id() as i32);
        nix::sys::signal::kill(pid, nix::sys::signal::Signal::SIGQUIT).unwrap();
        server.0.wait().unwrap();
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.postgres.sql(POSTGRES_URL, sql)
    }

    pub fn start_control_plane(&mut self, number: usize) {
        let name = format!("control-{number}");
        let mut command = Command::new(program("mayflyd"));
        command
            .arg("control")
            .args(&self.flags)
            .args(Bucket::flags(self.address))
            .args(["--postgres-url", POSTGRES_URL]);
        command
            .arg("--data-dir")
            .arg(self.directory.join(&name))
            .arg("--master-key-file")
            .arg(self.directory.join("master.key"));
        command.args(["--listen", &format!("127.0.0.1:{}", port_for_clients(number))]);
        command.args(["--fleet-listen", &format!("127.0.0.1:{}", port_for_hosts(number))]);

        let seen = self.log(&name).len();
        let mut process =
            Owned::start(command.env_remove("JOURNAL_STREAM").env_remove("NOTIFY_SOCKET").stderr(self.log_file(&name)));
        until("the control plane is ready", || {
            assert!(process.0.try_wait().unwrap().is_none(), "{}", self.log(&name));
            self.log(&name)[seen..].contains("ready on http")
        });
        self.control_planes[number] = Some(process);
    }

    pub fn kill_control_plane(&mut self, number: usize) {
        self.control_planes[number] = None;
    }

    fn start_balancer(&self, haproxy: &Path, also_on: Option<TcpListener>) -> Owned {
        let servers = |port: fn(usize) -> usize| {
            String::from_iter(
                (0..CONTROL_PLANES)
                    .map(|number| format!("  server control-{number} 127.0.0.1:{} check inter 1s\n", port(number))),
            )
        };
        let inherited = if also_on.is_some() { "  bind fd@3\n" } else { "" };
        let configuration = format!(
            "global\n  maxconn 4000\n\
             defaults\n  mode tcp\n  balance roundrobin\n  option redispatch 1\n  retries 3\n\
             \x20 timeout connect 2s\n  timeout client 24h\n  timeout server 24h\n\
             listen clients\n  bind {}\n{inherited}{}listen hosts\n  bind :{JOIN_PORT}\n{}",
            URL.trim_start_matches("http://"),
            servers(port_for_clients),
            servers(port_for_hosts),
        );
        fs::write(self.directory.join("haproxy.cfg"), configuration).unwrap();

        let mut command = Command::new("sh");
        command.args(["-c", "exec \"$0\" -db -f haproxy.cfg 3<&0 </dev/null"]).arg(haproxy.join("haproxy"));
        command.current_dir(&self.directory).env("LD_LIBRARY_PATH", haproxy).stderr(self.log_file("haproxy"));
        let balancer =
            Owned::start(command.stdin(also_on.map_or(Stdio::null(), |listener| OwnedFd::from(listener).into())));
        eventually("HAProxy listens", || TcpStream::connect(("127.0.0.1", JOIN_PORT)));
        balancer
    }

    pub fn master_key(&self) -> String {
        fs::read_to_string(self.directory.join("master.key")).unwrap().trim().into()
    }

    /// A client of one control plane, past HAProxy.
    pub fn control_plane(&self, number: usize) -> Api {
        Api::at(&format!("http://127.0.0.1:{}", port_for_clients(number)), &self.key, None)
    }

    /// The flags with which a supervisor joins. `api` is a client of the fleet.
    pub fn join_flags(&self, api: &Api) -> Vec<String> {
        let token = api.post("/v1/join-tokens", json!({})).expect(200)["token"].as_str().unwrap().to_owned();
        vec!["--join-address".into(), format!("{}:{JOIN_PORT}", self.address), "--join-token".into(), token]
    }
}

impl Drop for Centre {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for name in ["control-0", "control-1", "postgres", "haproxy"] {
                eprintln!("--- the log of {name} ends:\n{}", last_lines(self.log(name).lines(), 12));
            }
        }
        self.control_planes.clear();
        self.stop_postgres();
    }
}
