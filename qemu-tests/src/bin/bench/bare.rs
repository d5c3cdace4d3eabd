//! A bare QEMU restore of the supervisor's own snapshot. It has no ledger, cgroup, jail, slot or new identity, and its
//! disk is copied before its clock starts.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mayfly_protocol::frame::Frame;
use mayfly_protocol::{Command, Guest, Program, Reply, Request};
use mayfly_qemu_tests::{Rig, program};
use mayfly_types::config::Config;
use mayfly_types::{Accelerator, Shape, random_bytes};
use mayfly_vmm::qemu::Qemu;
use mayfly_vmm::{Driver, Invocation, Spec, monitor_of};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::SCRIPT;

pub struct Bare {
    pub qemu: Qemu,
    accelerator: Accelerator,
    /// The bake's memory, devices and disk.
    saved: [PathBuf; 3],
    tap: File,
}

impl Bare {
    /// The rig must have baked `base` in its default shape, and nothing else.
    pub fn new(rig: &Rig) -> Result<Self> {
        let accelerator = serde_json::from_value(rig.api().get("/readyz").expect(200)["accelerator"].clone())?;
        let ledger = rusqlite::Connection::open(rig.data.join("ledger.db"))?;
        let files: String = ledger.query_row("SELECT record -> 'files' FROM bakes", [], |row| row.get(0))?;
        let saved =
            serde_json::from_str::<[String; 3]>(&files)?.map(|file| rig.data.join("store/system/images").join(file));
        Ok(Self { qemu: Qemu::find(&Config::default())?, accelerator, saved, tap: mayfly_net::open_tap()? })
    }

    /// Gives the times to the first result and to the process's end.
    pub async fn sample(&self, rig: &Rig) -> Result<[Duration; 2]> {
        Ok(self.run(rig, async |_, _| Ok(())).await?.0)
    }

    /// The same, with `more` done between the two. It is given the guest and QEMU's pid.
    pub async fn run<T>(
        &self,
        rig: &Rig,
        more: impl AsyncFnOnce(Guest, u32) -> Result<T>,
    ) -> Result<([Duration; 2], T)> {
        let work = async |guest: Guest, pid, began: Instant| {
            run_script(&guest, "first").await?;
            Ok((began.elapsed(), more(guest, pid).await?))
        };
        self.restore(rig, work).await.map(|((first, value), end)| ([first, end], value))
    }

    /// `work` is given the guest, just resumed, QEMU's pid, and when QEMU was started. Also gives the time of the kill.
    pub async fn restore<T>(
        &self,
        rig: &Rig,
        work: impl AsyncFnOnce(Guest, u32, Instant) -> Result<T>,
    ) -> Result<(T, Duration)> {
        let home = tempfile::tempdir_in(&rig.scratch)?;
        let directory = home.path();
        let disk = &home.path().join("disk");
        let [memory, devices, baked_disk] = &self.saved;
        mayfly_chunks::sparse::copy(&File::open(baked_disk)?, &File::create(disk)?)?;
        let [kernel, initramfs, root] = &["kernel", "initramfs", "base.erofs"].map(|name| program("guest").join(name));
        let accelerator = self.accelerator;
        let shape = Shape::default();
        let tap = self.tap.try_clone()?;
        let volumes = Vec::new();
        let devices = Some(&**devices);
        let spec = Spec {
            name: "bare",
            directory,
            uid: 0,
            in_memory: false,
            accelerator,
            shape,
            kernel,
            initramfs,
            root,
            disk,
            volumes,
            tap,
            tap_name: mayfly_net::TAP,
            memory,
            devices,
        };
        let Invocation { program, arguments, descriptors, .. } = self.qemu.prepare(spec)?;
        let mut qemu = std::process::Command::new(program);
        let inherit = move || {
            Ok(descriptors.iter().try_for_each(|fd| fcntl(fd, FcntlArg::F_SETFD(FdFlag::empty())).map(drop))?)
        };
        // SAFETY: between fork and exec, `inherit` makes system calls only.
        unsafe { qemu.args(arguments).pre_exec(inherit) };

        let began = Instant::now();
        let mut child = qemu.spawn()?;
        let result = async { work(resume(directory).await?, child.id(), began).await }.await;
        let began = Instant::now();
        child.kill()?;
        child.wait()?;
        result.map(|value| (value, began.elapsed()))
    }
}

async fn resume(directory: &std::path::Path) -> Result<Guest> {
    let (guest, connection) = Guest::connect(monitor_of(directory).control(directory).await?, random_bytes()).await?;
    tokio::spawn(connection);
    monitor_of(directory).attach(directory).await?.resume().await?;
    Ok(guest)
}

pub async fn run_script(guest: &Guest, id: &str) -> Result<()> {
    let command = Command { hold: true, ..Command::new(Program::Shell(SCRIPT.into())) };
    let (_sender, mut call) = guest.open(&Request::Start { id: id.into(), command, attach: true }).await?;
    loop {
        if let Frame::Message(Reply::Exited(exit)) = call.next().await? {
            ensure!(exit.code == 0, "the command failed");
            return Ok(());
        }
    }
}
