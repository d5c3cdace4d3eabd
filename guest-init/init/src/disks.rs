//! The filesystems that hold a guest's state: its own disk, and the volumes on its spare drives.
//!
//! A freeze leaves each whole on its drive, whatever programs are doing, so it serves snapshots and releases alike.
//! It stops the programs too, so that none runs in a clone before that has its own randomness.

use std::cell::RefCell;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mayfly_protocol::Volume;
use nix::errno::Errno;
use nix::mount::MsFlags;

use tokio::sync::watch;

use crate::boot::{WORKLOAD, attach, set};

const BLOCK_BYTES: u64 = 4096;

nix::ioctl_readwrite!(freeze, b'X', 119, libc::c_int);
nix::ioctl_readwrite!(thaw, b'X', 120, libc::c_int);
nix::ioctl_write_ptr!(resize, b'f', 16, u64);

#[derive(Default)]
struct Frozen {
    /// Counts the thaws. A freeze that the host gave up on must not finish after one.
    round: u64,
    filesystems: Vec<Arc<File>>,
}

pub struct Disks {
    /// The disk, then each volume in the order of the drives.
    filesystems: RefCell<Vec<Arc<File>>>,
    /// The volumes, while some have yet to be mounted.
    pending: RefCell<Vec<Volume>>,
    frozen: Arc<Mutex<Frozen>>,
    /// From the request for a freeze until the thaw.
    is_still: watch::Sender<bool>,
}

fn lock(frozen: &Mutex<Frozen>) -> MutexGuard<'_, Frozen> {
    frozen.lock().unwrap_or_else(PoisonError::into_inner)
}

fn let_go(filesystem: &File) -> Result<()> {
    // SAFETY: the kernel does not use the argument.
    match unsafe { thaw(filesystem.as_raw_fd(), &mut 0) } {
        // A program has thawed it.
        Ok(_) | Err(Errno::EINVAL) => Ok(()),
        Err(error) => Err(error).context("cannot thaw a filesystem"),
    }
}

fn stop_programs(are_stopped: bool) -> Result<()> {
    set(&format!("{WORKLOAD}/cgroup.freeze"), if are_stopped { "1" } else { "0" })
}

fn drive(index: usize) -> String {
    format!("/dev/vd{}", char::from(b'c' + index as u8))
}

fn drive_of(volumes: &[Volume], index: usize) -> String {
    let read_only: Vec<_> = volumes.iter().map(|volume| volume.read_only).collect();
    let reader = drive(mayfly_protocol::drive_among_readers(&read_only, index));
    if Path::new(&reader).exists() { reader } else { drive(index) }
}

fn grow(filesystem: &File, drive: &str, bytes: u64) -> Result<()> {
    // The kernel hears of a drive's new size a moment after it has gone on.
    for _ in 0..500 {
        if File::open(drive)?.seek(SeekFrom::End(0))? >= bytes {
            break;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    // SAFETY: the kernel reads one 64-bit number.
    Ok(unsafe { resize(filesystem.as_raw_fd(), &(bytes / BLOCK_BYTES)) }.map(drop)?)
}

impl Disks {
    pub fn new(disk: File) -> Self {
        Self {
            filesystems: RefCell::new(vec![Arc::new(disk)]),
            pending: RefCell::default(),
            frozen: Arc::default(),
            is_still: watch::Sender::default(),
        }
    }

    pub fn is_still(&self) -> bool {
        *self.is_still.borrow()
    }

    /// A program that was started before this would stop half way, with guest-init waiting for it.
    pub async fn thawed(&self) {
        let mut is_still = self.is_still.subscribe();
        while *is_still.borrow_and_update() && is_still.changed().await.is_ok() {}
    }

    /// Gives the work, which blocks for as long as the flush takes.
    pub fn freeze(&self) -> impl FnOnce() -> Result<()> + Send + use<> {
        let filesystems = self.filesystems.borrow().clone();
        let frozen = self.frozen.clone();
        let round = lock(&frozen).round;
        self.is_still.send_replace(true);
        move || {
            let mut outcome = Ok(());
            // Volumes first: they outlive the sandbox.
            for filesystem in filesystems.into_iter().rev() {
                // SAFETY: the kernel does not use the argument.
                match (unsafe { freeze(filesystem.as_raw_fd(), &mut 0) }, &mut *lock(&frozen)) {
                    (Ok(_), frozen) if frozen.round == round => frozen.filesystems.push(filesystem),
                    (Ok(_), _) => {
                        let_go(&filesystem)?;
                        bail!("the freeze was called off");
                    }
                    // It is frozen already.
                    (Err(Errno::EBUSY), _) => {}
                    (Err(error), _) => outcome = Err(error).context("cannot flush a filesystem"),
                }
            }
            // Last, because a flush may need one of them, such as the server of a filesystem.
            let frozen = lock(&frozen);
            if frozen.round == round { stop_programs(true).and(outcome) } else { outcome }
        }
    }

    pub fn resume(&self, volumes: &[Volume]) -> Result<()> {
        let thawed = {
            let mut frozen = lock(&self.frozen);
            frozen.round += 1;
            frozen.filesystems.drain(..).map(|filesystem| let_go(&filesystem)).collect::<Vec<_>>()
        };
        let continued = if self.is_still.send_replace(false) { stop_programs(false) } else { Ok(()) };
        thawed.into_iter().collect::<Result<()>>().and(continued)?;

        if volumes.is_empty() {
            return Ok(());
        }
        self.pending.replace(volumes.into());
        let is_directory = |volume: &Volume| {
            Path::new(&volume.path)
                .ancestors()
                .find_map(|path| path.metadata().ok())
                .is_some_and(|found| found.is_dir())
        };
        match volumes.iter().all(|volume| volume.is_routine && is_directory(volume)) {
            true => Ok(()),
            false => self.mount_pending(),
        }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.borrow().is_empty()
    }

    /// It fails for as long as a volume cannot be mounted, so that nothing is written in its place.
    pub fn mount_pending(&self) -> Result<()> {
        let mut volumes = self.pending.borrow_mut();
        let mut filesystems = self.filesystems.borrow_mut();
        for (index, Volume { path, read_only, .. }) in volumes.iter().enumerate() {
            if filesystems.len() == index + 1 {
                // Making its directory would wait for a thaw that only this thread can bring.
                ensure!(!self.is_still(), "the volume at {path} is not mounted");
                let flags = if *read_only { MsFlags::MS_RDONLY } else { MsFlags::MS_NOATIME };
                // With `discard`, the host takes back what is deleted.
                attach(
                    &drive_of(&volumes, index),
                    path,
                    "ext4",
                    flags,
                    "discard,noinit_itable,no_prefetch_block_bitmaps",
                )?;
                filesystems.push(Arc::new(File::open(path)?));
            }
        }
        // One that cannot grow can still be used.
        for (index, Volume { path, grow_to, .. }) in std::mem::take(&mut *volumes).into_iter().enumerate() {
            if let Some(bytes) = grow_to {
                grow(&filesystems[index + 1], &drive(index), bytes)
                    .with_context(|| format!("cannot grow the volume at {path}"))?;
            }
        }
        Ok(())
    }
}
