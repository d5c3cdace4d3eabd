//! The one account of the disk. All that takes much room asks here first.
//!
//! A guest's disk, a volume and a scratch drive are sparse, so each has a [`Promise`] of its full size. What the
//! supervisor writes itself, such as a save or an unpacked image, has a [`Claim`] while it is being written. All that is
//! on the disk counts too, whoever put it there.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mayfly_chunks::{Store, sparse};
use mayfly_types::config::Config;
use mayfly_types::{ByteCount, Code, Describe, Error, Mib, OrgId, Result};
use mayfly_util::{Share, Shares, lock};

use crate::disk::measure;
use crate::model::room::{Commitments, Filesystem, Pressure, Terms};

/// How long a measurement of what guests have written may serve further requests.
const MEASUREMENT_LIFE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Books {
    commitments: Commitments,
    measurement: Option<Measurement>,
}

struct Measurement {
    /// At least this much of the promises is on the disk.
    written: u64,
    at: Instant,
}

pub struct DiskAccount {
    data: PathBuf,
    /// The directories whose files are those that have been promised room.
    promised_directories: Vec<PathBuf>,
    terms: Terms,
    can_share_blocks: bool,
    books: Mutex<Books>,
    uploads: Shares,
}

/// Room that a guest may come to fill. It is given back when this is dropped.
pub struct Promise {
    account: Arc<DiskAccount>,
    bytes: u64,
}

/// Room that the supervisor is about to fill. Drop this once the writing is over.
pub struct Claim {
    account: Arc<DiskAccount>,
    bytes: u64,
}

/// An upload's part of its organization's share of the disk. Keep it for as long as the upload is on the disk.
pub struct UploadShare {
    account: Arc<DiskAccount>,
    share: Share,
}

fn rounded_up(bytes: ByteCount) -> Mib {
    Mib(bytes.0.div_ceil(1 << 20))
}

impl DiskAccount {
    pub(crate) fn open(config: &Config, store: &Store, promised_directories: Vec<PathBuf>) -> Arc<Self> {
        // A disk that is too full for the trial is taken for one that must copy.
        let trial = store.scratch().and_then(|source| Ok(sparse::share(&source, &store.scratch()?)));
        Arc::new(Self {
            data: config.data_dir.clone(),
            promised_directories,
            terms: Terms::of(config),
            can_share_blocks: trial.unwrap_or(false),
            books: Mutex::default(),
            uploads: Shares::default(),
        })
    }

    pub fn filesystem(&self) -> Result<Filesystem> {
        measure::filesystem(&self.data).describe("cannot measure the data directory's disk")
    }

    pub fn pressure(&self) -> Result<Pressure> {
        Ok(self.terms.pressure(self.filesystem()?))
    }

    /// Tells whether a copy of a guest's file needs room. One that shares its blocks, as on XFS and Btrfs, needs none
    /// until the guest overwrites the original.
    pub fn copies_need_room(&self) -> bool {
        !self.can_share_blocks || self.terms.is_strict()
    }

    /// Gives the sum of all promises.
    pub fn promised(&self) -> ByteCount {
        ByteCount(lock(&self.books).commitments.promised)
    }

    /// Gives what could be promised on an empty disk.
    pub fn budget(&self) -> Result<Mib> {
        Ok(self.terms.budget(self.filesystem()?).whole_mib())
    }

    /// Gives `host_full` in place of a failure that has no code, if the disk is full. Other programs, such as a VMM,
    /// report a full disk only in words.
    pub fn explain(&self, error: Error) -> Error {
        if error.code == Code::Internal && self.pressure() == Ok(Pressure::Full) {
            return Code::HostFull.with(format!("the host's disk is full: {error}"));
        }
        error
    }

    /// Gives what can still be promised. Guests' files are measured only if that may be less than `wanted`.
    fn unpromised(&self, books: &mut Books, wanted: ByteCount) -> Result<ByteCount> {
        let recent = books.measurement.as_ref().filter(|measurement| measurement.at.elapsed() < MEASUREMENT_LIFE);
        let known_written = recent.map_or(0, |measurement| measurement.written);
        let at_least = self.terms.unpromised(self.filesystem()?, books.commitments, known_written);
        if at_least >= wanted {
            return Ok(at_least);
        }

        // The filesystem is measured second, so what a guest writes meanwhile counts twice rather than not at all.
        let measured = measure::unshared_bytes(&self.promised_directories, self.can_share_blocks);
        let written = measured.describe("cannot measure guests' disks")?;
        books.measurement = Some(Measurement { written, at: Instant::now() });
        Ok(self.terms.unpromised(self.filesystem()?, books.commitments, written))
    }
}

// Promises.
impl DiskAccount {
    /// Promises room if the budget has it.
    pub fn promise(self: &Arc<Self>, size: Mib) -> Result<Promise> {
        let mut books = lock(&self.books);
        self.require_unpromised(&mut books, size.bytes())?;
        books.commitments.promised += size.bytes().0;
        Ok(Promise { account: self.clone(), bytes: size.bytes().0 })
    }

    /// Counts the promise to something that exists already, whether or not it fits.
    pub fn promise_unchecked(self: &Arc<Self>, size: Mib) -> Promise {
        lock(&self.books).commitments.promised += size.bytes().0;
        Promise { account: self.clone(), bytes: size.bytes().0 }
    }

    /// Refuses what [`Self::promise`] would refuse now.
    pub fn require_promisable(&self, size: Mib) -> Result<()> {
        self.require_unpromised(&mut lock(&self.books), size.bytes())
    }

    /// Gives what can certainly still be promised, without measuring guests' files.
    pub fn least_unpromised(&self) -> Result<Mib> {
        Ok(self.unpromised(&mut lock(&self.books), ByteCount(0))?.whole_mib())
    }

    /// Gives the size for one of the supervisor's own drives: `wanted`, or a quarter of what can still be promised.
    pub fn modest_size(&self, wanted: Mib) -> Result<Mib> {
        const PARTS: u64 = 4;
        let unpromised = self.unpromised(&mut lock(&self.books), Mib(wanted.0 * PARTS).bytes())?;
        Ok(wanted.min(Mib(unpromised.whole_mib().0 / PARTS)))
    }

    fn require_unpromised(&self, books: &mut Books, wanted: ByteCount) -> Result<()> {
        let left = self.unpromised(books, wanted)?;
        if left >= wanted {
            return Ok(());
        }
        let why = format!(
            "the host is full: this needs {} of disk, and {} is left of the {} that may be promised",
            rounded_up(wanted),
            left.whole_mib(),
            self.budget()?
        );
        Err(Code::HostFull.with(format!("{why}; destroy a sandbox, delete something, or try again later")))
    }
}

// What the supervisor writes itself.
impl DiskAccount {
    /// Sets room aside for something that is about to be written, if that leaves the reserve free.
    pub fn claim(self: &Arc<Self>, needed: ByteCount) -> Result<Claim> {
        self.claim_in_place_of(needed, ByteCount(0))
    }

    /// Does as [`Self::claim`], for a write that takes the place of `forgone` bytes of a promise.
    pub fn claim_in_place_of(self: &Arc<Self>, needed: ByteCount, forgone: ByteCount) -> Result<Claim> {
        let mut books = lock(&self.books);
        self.require_writable(&mut books, needed, forgone)?;
        books.commitments.claimed += needed.0;
        Ok(Claim { account: self.clone(), bytes: needed.0 })
    }

    /// Does as [`Self::claim`], but may use the reserve. It is for what would otherwise be lost.
    pub fn claim_even_reserve(self: &Arc<Self>, needed: ByteCount) -> Result<Claim> {
        let mut books = lock(&self.books);
        let free = ByteCount(self.filesystem()?.free.0.saturating_sub(books.commitments.claimed));
        if free <= needed {
            let why = format!("its disk has only {} free, and this may need {}", free.whole_mib(), rounded_up(needed));
            return Err(Code::HostFull.with(format!("the host is full: {why}")));
        }
        books.commitments.claimed += needed.0;
        Ok(Claim { account: self.clone(), bytes: needed.0 })
    }

    /// Refuses what [`Self::claim`] would refuse now. It is for a small write that follows at once.
    pub fn require_room(&self, needed: ByteCount) -> Result<()> {
        self.require_writable(&mut lock(&self.books), needed, ByteCount(0))
    }

    /// Refuses once the disk is down to its reserve.
    pub fn require_any_room(&self) -> Result<()> {
        self.require_room(ByteCount(0))
    }

    fn require_writable(&self, books: &mut Books, needed: ByteCount, forgone: ByteCount) -> Result<()> {
        let filesystem = self.filesystem()?;
        if self.terms.writable(filesystem, books.commitments) <= needed {
            let free = ByteCount(filesystem.free.0.saturating_sub(books.commitments.claimed)).whole_mib();
            let mut why =
                format!("the host is full: its disk has only {free} free, and {} is reserved", self.terms.reserve);
            if needed.0 > 0 {
                why += &format!("; this may need {}", rounded_up(needed));
            }
            return Err(Code::HostFull.with(why));
        }
        if self.terms.is_strict() {
            self.require_unpromised(books, ByteCount(needed.0.saturating_sub(forgone.0)))?;
        }
        Ok(())
    }

    /// Begins to count an upload against its organization's share.
    pub fn begin_upload(self: &Arc<Self>, org: &OrgId) -> UploadShare {
        UploadShare { account: self.clone(), share: self.uploads.begin(org) }
    }
}

impl UploadShare {
    /// Makes room for the next piece of the upload.
    pub fn grow(&mut self, bytes: ByteCount) -> Result<()> {
        let account = &self.account;
        account.require_room(bytes)?;
        let commitments = lock(&account.books).commitments;
        let writable = account.terms.writable(account.filesystem()?, commitments);
        if self.share.grow(bytes.0, account.uploads.total() + writable.0) {
            return Ok(());
        }
        let why = "the organization's uploads would take more of the host's disk than they leave free";
        Err(Code::QuotaExceeded.with(format!("{why}: wait for its builds to end, or send less")))
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        let mut books = lock(&self.account.books);
        books.commitments.promised -= self.bytes;
        // The last measurement may have counted files that went with this promise.
        if let Some(measurement) = &mut books.measurement {
            measurement.written = measurement.written.saturating_sub(self.bytes);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.account.books).commitments.claimed -= self.bytes;
    }
}
