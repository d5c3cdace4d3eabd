//! `./dev bench [SAMPLES] [PART...]`: times at the client, as ratios. What is compared takes turns, so that it shares the
//! machine's moods.

mod bare;
mod density;
mod environments;
mod history;
mod podman;
mod profile;
mod restore;
mod table;
mod throughput;

use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mayfly_qemu_tests::{Rig, until};
use serde_json::{Value, json};

use crate::table::Table;

const SCRIPT: &str = "echo hello";

type Part = fn(usize) -> Result<()>;

const PARTS: [(&str, Part); 8] = [
    ("restore", restore::report),
    ("profile", profile::report),
    ("podman", podman::report),
    ("density", density::report),
    ("upload", throughput::report_upload),
    ("throughput", throughput::report),
    ("history", history::report),
    ("environments", environments::report),
];

fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let began = Instant::now();
    (work(), began.elapsed())
}

/// A supervisor that has baked `base`, and has made one sandbox.
fn serving(flags: &[&str]) -> Rig {
    let mut rig = Rig::empty(flags);
    rig.serve();
    rig.create().destroy();
    rig
}

/// So that a refill slows down nothing that is being timed.
fn await_spares(rig: &Rig, count: usize) {
    until("the pool is full", || rig.api().get("/metrics").text.contains(&format!("mayfly_spares {count}\n")));
}

type Errand = Box<dyn FnOnce(&mut Rig) + Send>;

/// A second rig. It has a thread of its own, since a thread is in one network namespace.
struct Beside(Option<(mpsc::Sender<Errand>, std::thread::JoinHandle<()>)>);

impl Beside {
    fn new(make: impl FnOnce() -> Rig + Send + 'static) -> Self {
        let (errands, queue) = mpsc::channel::<Errand>();
        let thread = std::thread::spawn(move || {
            let mut rig = make();
            queue.into_iter().for_each(|errand| errand(&mut rig));
        });
        let beside = Self(Some((errands, thread)));
        beside.run(|_| ());
        beside
    }

    fn run<T: Send + 'static>(&self, work: impl FnOnce(&mut Rig) -> T + Send + 'static) -> T {
        let (tell, told) = mpsc::channel();
        let (errands, _) = self.0.as_ref().expect("it is not dropped");
        errands.send(Box::new(move |rig| tell.send(work(rig)).expect("the caller waits"))).expect("the rig lives");
        told.recv().expect("the rig lives")
    }
}

impl Drop for Beside {
    fn drop(&mut self) {
        if self.0.take().map(|(_, thread)| thread).is_some_and(|thread| thread.join().is_err()) {
            eprintln!("the second rig failed");
        }
    }
}

/// Gives the times to the create's reply, to the first result, and of the destroy.
fn sample(rig: &Rig, request: &Value) -> [Duration; 3] {
    let began = Instant::now();
    let sandbox = rig.api().create(request.clone());
    let created = began.elapsed();
    assert_eq!(sandbox.exec(json!({"cmd": SCRIPT}))["stdout"], "hello\n");
    let first_result = began.elapsed();
    let began = Instant::now();
    sandbox.destroy();
    [created, first_result, began.elapsed()]
}

fn main() -> Result<()> {
    let mut names: Vec<_> = std::env::args().skip(1).collect();
    let count = names.first().and_then(|first| first.parse().ok()).inspect(|_| drop(names.remove(0))).unwrap_or(100);
    let known = PARTS.map(|(name, _)| name);
    let is_valid = count > 0 && names.iter().all(|name| known.contains(&name.as_str()));
    ensure!(is_valid, "usage: ./dev bench [SAMPLES] [{}]...", known.join("|"));
    let processors = std::fs::read_to_string("/proc/cpuinfo")?;
    let model = processors.lines().find_map(|line| line.strip_prefix("model name\t: ")).unwrap_or("unknown");
    let accelerator = serving(&[]).api().get("/readyz").expect(200)["accelerator"].clone();
    println!("accelerator {accelerator}; {} x {model}", std::thread::available_parallelism()?);
    for (name, report) in
        PARTS.into_iter().filter(|(name, _)| names.is_empty() || names.iter().any(|asked| asked == name))
    {
        println!("\n# {name}");
        report(count).context(name)?;
    }
    Ok(())
}
