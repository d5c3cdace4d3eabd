//! A fleet whose hosts each have namespaces of their own, and a link to a bridge in the centre's.

use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use crate::client::api::Api;
use crate::client::sandbox::Sandbox;
use crate::fleet::centre::{Centre, JOIN_PORT};
use crate::host::rig::Rig;
use crate::support::process::succeeded;
use crate::support::wait::eventually;

/// The range is set aside for tests of networks.
const CENTRE_ADDRESS: &str = "198.18.0.1";

/// Which connections between a host and the control planes are dropped.
#[derive(Debug, Clone, Copy)]
pub enum Cut {
    ToHost,
    FromHost,
    Both,
    /// Only the bucket is out of its reach.
    Bucket,
}

pub struct Fleet {
    /// A host that has been deleted is `None`.
    hosts: Vec<Option<Rig>>,
    pub centre: Centre,
    /// The centre's namespaces, in which clients run. It has no supervisor, and its `api` is the fleet's.
    pub hub: Rig,
    host_flags: Vec<String>,
}

impl Fleet {
    /// Moves the calling thread into a new network namespace, and starts a fleet with no hosts there.
    pub fn without_hosts(control_flags: &[&str], host_flags: &[&str], also_on: Option<TcpListener>) -> Option<Self> {
        let mut hub = Rig::empty(control_flags);
        hub.sh(&format!(
            "ip link add fleet type bridge; ip address add {CENTRE_ADDRESS}/24 dev fleet; ip link set fleet up"
        ));
        let centre = Centre::start(&hub.scratch, CENTRE_ADDRESS, &hub.flags, also_on)?;
        hub.use_key(&centre.key);
        Some(Self {
            hosts: Vec::new(),
            centre,
            hub,
            host_flags: host_flags.iter().map(|flag| flag.to_string()).collect(),
        })
    }

    /// Starts a fleet, or gives `None` after saying that the test is skipped.
    pub fn start(hosts: usize, control_flags: &[&str], host_flags: &[&str]) -> Option<Self> {
        let mut fleet = Self::without_hosts(control_flags, host_flags, None)?;
        for _ in 0..hosts {
            let number = fleet.add_machine();
            fleet.join(number);
        }
        Some(fleet)
    }

    pub fn name_of(number: usize) -> String {
        format!("host-{}", number + 1)
    }

    fn address_of(number: usize) -> String {
        format!("198.18.0.{}", 11 + number)
    }

    /// Adds a machine that has `base` baked, and gives its number. Its supervisor has not been started.
    pub fn add_machine(&mut self) -> usize {
        let number = self.hosts.len();
        // A rig takes the thread that makes it into its network namespace.
        let mut rig =
            std::thread::scope(|scope| scope.spawn(|| Rig::seeded(&["--listen", "0.0.0.0:7878"])).join().unwrap());
        rig.flags.extend(self.host_flags.clone());

        let link =
            format!("ip link add host{number} master fleet up type veth peer name eth0 netns {}", rig.init_pid());
        succeeded(Command::new("sh").args(["-c", &link]));
        rig.sh(&format!("ip address add {}/24 dev eth0; ip link set eth0 up", Self::address_of(number)));

        self.hosts.push(Some(rig));
        number
    }

    /// Starts a machine's supervisor with a token, and waits until the fleet has it as ready.
    pub fn join(&mut self, number: usize) {
        let flags = self.centre.join_flags(&self.api());
        let rig = self.host_mut(number);
        rig.flags.extend(flags);
        rig.flags.extend(["--host-name".into(), Self::name_of(number)]);
        rig.serve();
        self.await_status(number, "ready");
    }

    pub fn host(&self, number: usize) -> &Rig {
        self.hosts[number].as_ref().unwrap()
    }

    pub fn host_mut(&mut self, number: usize) -> &mut Rig {
        self.hosts[number].as_mut().unwrap()
    }

    /// Ends all that runs on a host, and erases its disk.
    pub fn delete_host(&mut self, number: usize) {
        self.hosts[number] = None;
    }

    /// A client of the fleet's address, with the admin key.
    pub fn api(&self) -> Api {
        self.hub.api()
    }

    /// A client of one host's own listener.
    pub fn straight_to(&self, number: usize, key: &str) -> Api {
        Api::at(&format!("http://{}:7878", Self::address_of(number)), key, None)
    }

    /// Creates a sandbox on one host.
    #[track_caller]
    pub fn create_on(&self, number: usize, mut request: Value) -> Sandbox {
        request["host_labels"] = json!({"host": Self::name_of(number)});
        self.api().create(request)
    }

    /// Waits until the fleet gives a host this status, and gives its description.
    #[track_caller]
    pub fn await_status(&self, number: usize, status: &str) -> Value {
        eventually("the host has the status", || {
            let all =
                self.api().try_get("/v1/hosts").filter(|reply| reply.status == 200).ok_or(Value::Null)?.expect(200);
            let found = all
                .as_array()
                .unwrap()
                .iter()
                .find(|host| host["name"] == Self::name_of(number) && host["status"] == status);
            found.cloned().ok_or(all)
        })
    }

    /// Drops a host's packets, as a broken switch or firewall would.
    pub fn cut(&self, number: usize, cut: Cut) {
        let rule = match cut {
            Cut::ToHost => format!("tcp dport {JOIN_PORT}"),
            Cut::FromHost => format!("tcp sport {JOIN_PORT}"),
            Cut::Both => String::new(),
            Cut::Bucket => "tcp sport 8333".into(),
        };
        self.host(number).sh(&format!(
            "nft 'table inet cut {{ chain in {{ type filter hook input priority -10; iifname eth0 {rule} drop; }}; }}'"
        ));
    }

    /// Gives how many bytes a host has got from the rest of the fleet.
    pub fn bytes_received(&self, number: usize) -> u64 {
        let links: Value = serde_json::from_str(&self.host(number).sh("ip -json -statistics link show eth0")).unwrap();
        links[0]["stats64"]["rx"]["bytes"].as_u64().unwrap()
    }

    /// Begins or ends a host's drain.
    #[track_caller]
    pub fn drain(&self, number: usize, draining: bool) {
        let path = format!("/v1/hosts/{}/drain", Self::name_of(number));
        self.api().send("PUT", &path, json!({"draining": draining})).expect(200);
    }

    pub fn mend(&self, number: usize) {
        self.host(number).sh("nft delete table inet cut");
    }

    /// Waits until the fleet's audit finds nothing.
    #[track_caller]
    pub fn await_clean(&self) {
        eventually("the audit is clean", || {
            let reply = self.api().get("/v1/audit");
            if reply.status == 200 && reply.expect(200)["clean"] == true {
                Ok(())
            } else {
                Err(format!("{:.3000}", reply.text))
            }
        });
    }
}
