//! Makes, adopts and releases more scopes and slots than there is room for guests, with the supervisor's own code.
//!
//! It runs as a systemd service on a host that is made for the test. A plain process stands in for each VMM.

mod stand_in;

use std::fs::{self, File};
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_ledger::Ledger;
use mayfly_ledger::resource::{Gone, Kind, Resource};
use mayfly_net::{Network, Reservation};
use mayfly_types::config::{Config, LauncherChoice};
use mayfly_types::{InstanceId, MachineId, Mib, NetworkPolicy};
use mayfly_vmm::enclosure::{CgroupAttach, Enclosure, Enclosures, Limits, Opening};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

const DIRECTORY: &str = "/run/crowd";
const INSTANCE: &str = "00c0ffee";
/// How many slots are built or adopted at once. Scopes are all asked for at once.
const SLOTS_AT_ONCE: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(600);
/// The kernel gives a process's user time and its system time each in hundredths of a second.
const ROUNDING: Duration = Duration::from_millis(20);
const LIMITS: Limits = Limits { cpu_percent: 100, memory: Mib(64), may_swap: true, tasks: 8 };

#[derive(Parser)]
enum Action {
    /// Make this many scopes and slots, see each reach the peer, and leave them running
    Make { peer: Ipv4Addr, count: usize },
    /// Adopt what `make` left, see each reach the peer again, and release them all
    Finish { peer: Ipv4Addr },
    /// Be a stand-in for a VMM
    StandIn { peer: Ipv4Addr },
}

/// One stand-in, with its slot.
#[derive(Serialize, Deserialize)]
struct Member {
    machine: MachineId,
    slot: String,
    pid: u32,
}

impl Member {
    fn slot(&self) -> Resource {
        Resource::new(mayfly_net::KIND, &self.slot)
    }

    fn answered_pings(&self) -> Result<u64> {
        Ok(fs::metadata(path(self.machine.as_str()))?.len())
    }
}

fn path(name: &str) -> PathBuf {
    Path::new(DIRECTORY).join(name)
}

struct Host {
    peer: Ipv4Addr,
    network: Arc<Network>,
    enclosures: Enclosures,
    units: Arc<dyn Kind>,
}

impl Host {
    async fn open(peer: Ipv4Addr, has_open_slots: bool) -> Result<Self> {
        fs::create_dir_all(DIRECTORY)?;
        let settings = format!("allow_guest_egress = ['{peer}/32']");
        let config = Config::from_toml(settings.as_bytes(), Default::default())?;
        let instance = InstanceId::parse(INSTANCE).context("the instance's id is invalid")?;
        let ledger = Ledger::open(&path("ledger.db"))?;
        let network = Network::open(&config, &instance, &ledger, has_open_slots).await?;
        let enclosures = Enclosures::open(LauncherChoice::Systemd, &instance, 0..0).await?;
        let units = enclosures.kinds().into_iter().find(|kind| kind.name() == "unit").context("there are no units")?;
        Ok(Self { peer, network, enclosures, units })
    }

    fn enclosure_of(&self, member: &Member) -> Result<Enclosure> {
        self.enclosures.among(&[self.enclosures.plan(&member.machine)])
    }

    /// Leases a slot, and starts a stand-in in it.
    async fn start_member(&self) -> Result<Member> {
        let machine = MachineId::generate();
        let Reservation { resource, slot } = self.network.reserve_slot(&machine).await?;
        let tap = slot.lease(&machine, NetworkPolicy::default().rules()?).await?;

        let mut command = Command::new(std::env::current_exe()?);
        command.args(["stand-in", &self.peer.to_string()]);
        command.stdin(tap).stdout(File::create(path(machine.as_str()))?).stderr(Stdio::null());
        let namespace = File::open(format!("/proc/self/fd/{}", slot.namespace().as_raw_fd()))?;
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(move || Ok(setns(&namespace, CloneFlags::CLONE_NEWNET)?)) };
        Ok(Member { machine, slot: resource.name, pid: command.spawn()?.id() })
    }

    /// Has systemd put a stand-in in a scope.
    async fn enclose(&self, member: &Member) -> Result<Enclosure> {
        let enclosure = self.enclosure_of(member)?;
        let Opening { attach, supervise } = enclosure.open(LIMITS)?;
        let CgroupAttach::BySystemd(mut socket) = attach else { bail!("the enclosure is no unit") };
        socket.write_all(&member.pid.to_be_bytes())?;
        supervise.await?;
        Ok(enclosure)
    }

    async fn adopt_slot(&self, member: &Member) -> Result<()> {
        let namespace = File::open(format!("/proc/{}/ns/net", member.pid))?;
        self.network.adopt(&member.slot(), namespace, NetworkPolicy::default().rules()?).await?;
        Ok(())
    }

    async fn release_scope(&self, member: &Member) -> Result<()> {
        let gone = self.units.release(&self.enclosures.plan(&member.machine)).await?;
        ensure!(gone == Gone::Released, "the scope of {} was absent", member.machine);
        Ok(())
    }

    async fn release_slot(&self, member: &Member) -> Result<()> {
        let gone = self.network.release(&member.slot()).await?;
        ensure!(gone == Gone::Released, "{} was absent", member.slot);
        Ok(())
    }

    /// Asks systemd and the kernel how many scopes and slots there are.
    async fn require_count(&self, count: usize) -> Result<()> {
        let scopes = self.units.observe().await?.len();
        let slots = self.network.observe().await?.len();
        ensure!(scopes == count && slots == count, "there are {scopes} scopes and {slots} slots, not {count}");
        Ok(())
    }
}

async fn until(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !condition()? {
        ensure!(began.elapsed() < TIMEOUT, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

/// Waits until every stand-in has had another ping answered.
async fn require_traffic(members: &[Member]) -> Result<()> {
    let answered: Vec<_> = members.iter().map(Member::answered_pings).collect::<Result<_>>()?;
    for (member, before) in members.iter().zip(answered) {
        until(&format!("{} has traffic", member.slot), || Ok(member.answered_pings()? > before)).await?;
    }
    Ok(())
}

/// Kills a stand-in, and checks that its processor time outlasts its cgroup.
async fn require_last_cpu_time(member: &Member, enclosure: &Enclosure) -> Result<()> {
    let cgroups = fs::read_to_string(format!("/proc/{}/cgroup", member.pid))?;
    let cgroup = cgroups.lines().find_map(|line| line.strip_prefix("0::")).context("it has no cgroup")?;
    let directory = format!("/sys/fs/cgroup{cgroup}");
    ensure!(fs::exists(&directory)?, "{directory} does not exist");
    let alive = enclosure.cpu_time().await?;
    kill(Pid::from_raw(member.pid.try_into()?), Signal::SIGKILL)?;
    until("the cgroup has gone", || Ok(!fs::exists(&directory)?)).await?;
    let dead = enclosure.cpu_time().await?;
    ensure!(dead + ROUNDING >= alive, "{} had used {alive:?}, and after its death {dead:?}", member.machine);
    Ok(())
}

async fn make(peer: Ipv4Addr, count: usize) -> Result<()> {
    let host = Host::open(peer, false).await?;
    let starts = stream::iter(0..=count).map(|_| host.start_member());
    let mut members: Vec<_> = starts.buffered(SLOTS_AT_ONCE).try_collect().await?;
    println!("made the slots");
    let enclosures = try_join_all(members.iter().map(|member| host.enclose(member))).await?;
    println!("made the scopes");
    require_traffic(&members).await?;

    // There is one more than was asked for, which dies.
    let last = members.pop().context("there are none")?;
    require_last_cpu_time(&last, &enclosures[count]).await?;
    host.release_scope(&last).await?;
    host.release_slot(&last).await?;

    host.require_count(count).await?;
    fs::write(path("members.json"), serde_json::to_vec(&members)?)?;
    println!("{count} are running");
    Ok(())
}

async fn finish(peer: Ipv4Addr) -> Result<()> {
    let members: Vec<Member> = serde_json::from_slice(&fs::read(path("members.json"))?)?;
    let host = Host::open(peer, true).await?;
    stream::iter(&members).map(Ok).try_for_each_concurrent(SLOTS_AT_ONCE, |member| host.adopt_slot(member)).await?;
    let enclosures: Vec<_> = members.iter().map(|member| host.enclosure_of(member)).collect::<Result<_>>()?;
    stream::iter(&enclosures).for_each_concurrent(None, Enclosure::adopt).await;
    host.require_count(members.len()).await?;
    println!("adopted {}", members.len());

    // Each of these is a call to systemd, and nothing here holds them back.
    try_join_all(members.iter().map(|_| host.enclosures.host_is_shutting_down())).await?;
    require_traffic(&members).await?;
    require_last_cpu_time(&members[0], &enclosures[0]).await?;

    try_join_all(members.iter().map(|member| host.release_scope(member))).await?;
    println!("released the scopes");
    stream::iter(&members).map(Ok).try_for_each_concurrent(SLOTS_AT_ONCE, |member| host.release_slot(member)).await?;
    host.require_count(0).await?;
    host.network.close().await?;
    println!("released {}", members.len());
    Ok(())
}

fn main() -> Result<()> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match Action::parse() {
        Action::Make { peer, count } => runtime()?.block_on(make(peer, count)),
        Action::Finish { peer } => runtime()?.block_on(finish(peer)),
        Action::StandIn { peer } => stand_in::run(peer),
    }
}
