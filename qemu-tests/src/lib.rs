//! The rig for tests and benchmarks that boot real microVMs.
//!
//! A [`Rig`] is a host of its own: network, process and mount namespaces with no route out. Whatever it starts dies
//! with it, and what it holds can be counted without asking the product.

#![allow(clippy::unwrap_used, reason = "a rig that cannot do its part should fail the test there and then")]

mod api;
pub mod appliance;
mod bucket;
mod builds;
mod census;
mod forge;
mod internet;
mod provider;
mod registry;
mod rig;
mod server;
mod skip;
mod state;

use std::fmt::Debug;
use std::time::{Duration, Instant};

pub use api::{Api, Events, Reply, Sandbox};
pub use bucket::Bucket;
pub use census::Census;
pub use forge::{Forge, write_files};
pub use internet::Internet;
pub use provider::{Provider, Turn};
pub use registry::{Image, Layer, Registry};
pub use rig::{Rig, URL, program};
pub use server::{Received, Server, Wire};
pub use skip::given;

/// Far longer than anything should take, even under emulation on a loaded machine.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// Waits until `attempt` succeeds, and fails with its last error if it never does.
#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let began = Instant::now();
    let mut pause = Duration::from_millis(5);
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) => assert!(began.elapsed() < TIMEOUT, "gave up waiting until {what}: {error:#?}"),
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(()).ok_or("it is not so"));
}

/// Runs `work` for each number below `count`, on `threads` threads.
pub fn in_parallel<T: Send>(count: usize, threads: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let next = std::sync::atomic::AtomicUsize::new(0);
    let take = || Some(next.fetch_add(1, std::sync::atomic::Ordering::Relaxed)).filter(|number| *number < count);
    std::thread::scope(|scope| {
        let workers: Vec<_> =
            (0..threads).map(|_| scope.spawn(|| std::iter::from_fn(take).map(&work).collect::<Vec<_>>())).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

/// Scripts that end the guest that runs them, each with its receipt's reason.
pub fn guest_endings() -> [(String, &'static str); 3] {
    let reboot = |command: &str| format!("python -c 'import ctypes; ctypes.CDLL(None).reboot({command})'");
    // The kernel panics when it loses init, and a tracer can make init fault.
    let panic = "python -c 'import ctypes, os; c = ctypes.CDLL(None); c.ptrace(16, 1, 0, 0); os.waitpid(1, 0x40000000); \
                 c.ptrace(6, 1, 128, 0); c.ptrace(6, 1, 152, 0); c.ptrace(17, 1, 0, 0)'";
    [
        (reboot("0x4321fedc"), "guest_powered_off"),
        (reboot("0x1234567"), "guest_rebooted"),
        (panic.into(), "guest_panicked"),
    ]
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

/// Runs a command that must succeed, and gives its output.
#[track_caller]
pub fn succeeded(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
