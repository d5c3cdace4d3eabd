//! Tests of the store on a real directory.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use mayfly_types::{ByteCount, OrgId};
use proptest::prelude::*;

use crate::area::Area;
use crate::disk::list;
use crate::{CHUNK_BYTES, Digest, Hold, Manifest, Result, Root, Store, Swept, sparse};

struct Fixture {
    store: Arc<Store>,
    directory: tempfile::TempDir,
}

fn org() -> OrgId {
    "one".to_owned().into()
}

fn root(scope: &OrgId, files: &[Digest]) -> Root {
    Root { name: format!("{:.8}", files[0]), scope: scope.clone(), files: files.into(), is_remote: false }
}

/// Makes a file that has a chunk for each byte, filled with it.
fn striped(stripes: &[u8]) -> Vec<u8> {
    stripes.iter().map(|byte| vec![*byte; CHUNK_BYTES as usize]).collect::<Vec<_>>().concat()
}

impl Fixture {
    fn new(cache_limit: u64) -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        Self { store: Store::open(&directory.path().join("store"), ByteCount(cache_limit)).unwrap(), directory }
    }

    fn import(&self, hold: &Hold, bytes: &[u8]) -> Digest {
        let source = self.directory.path().join("source");
        fs::write(&source, bytes).unwrap();
        hold.import(&source).unwrap()
    }

    fn put(&self, scope: &OrgId, bytes: &[u8]) -> Digest {
        self.import(&self.store.hold(scope), bytes)
    }

    fn read(&self, scope: &OrgId, file: Digest) -> Result<Vec<u8>> {
        self.store.hold(scope).image(file).map(|image| fs::read(image.path).unwrap())
    }

    fn count(&self, scope: &OrgId, area: Area) -> usize {
        list(&self.store.directory(scope, area)).unwrap().len()
    }

    fn sweep(&self, scope: &OrgId, roots: &[Root]) -> Swept {
        self.store.begin_collection().sweep(scope, roots).unwrap()
    }
}

fn pieces() -> impl Strategy<Value = Vec<(u64, Vec<u8>)>> {
    prop::collection::vec((0..1_000_000u64, prop::collection::vec(0..3u8, 1..9000)), 0..6)
}

#[derive(Debug, Clone)]
enum Step {
    Write(Vec<u8>),
    Commit,
    Delete,
    BeginCollection,
    Sweep,
}

fn step() -> impl Strategy<Value = Step> {
    let write = prop::collection::vec(1..4u8, 1..3).prop_map(Step::Write);
    prop_oneof![write, Just(Step::Commit), Just(Step::Delete), Just(Step::BeginCollection), Just(Step::Sweep)]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn an_amended_file_is_the_one_that_a_whole_import_gives(first in pieces(), second in pieces()) {
        let Fixture { store, directory } = &Fixture::new(0);
        let path = directory.path().join("whole");
        let changes = store.scratch().unwrap();
        let whole = File::create(&path).unwrap();
for file in &[&whole, &changes] { file.set_len(1_009_000).unwrap(); }
for (offset, bytes) in &first { whole.write_all_at(bytes, *offset).unwrap(); }
        let system = store.hold(&OrgId::system());
        let hold = store.hold(&org());
        let base = system.import(&path).unwrap();

        for (offset, bytes) in &second {
for file in &[&whole, &changes] { file.write_all_at(bytes, *offset).unwrap(); }
        }
        let changed: Vec<_> = second.iter().map(|(offset, bytes)| *offset..offset + bytes.len() as u64).collect();
        let mut intake = hold.intake();
        let amended = intake.amended(Some(base), &changes, &changed).unwrap();
        intake.finish().unwrap();
        prop_assert_eq!(amended, Store::digest(&path).unwrap());

        let copy = directory.path().join("copy");
        sparse::copy(&File::open(hold.image(amended).unwrap().path).unwrap(), &File::create(&copy).unwrap()).unwrap();
        prop_assert!(fs::read(&copy).unwrap() == fs::read(&path).unwrap());
    }

    #[test]
    fn no_order_of_writers_and_collections_loses_a_chunk(steps in prop::collection::vec(step(), 0..30)) {
        let fixture = Fixture::new(0);
        let mut writers = Vec::new();
        let mut ledger = Vec::new();
        let mut collection = None;
        for step in steps {
            match step {
                Step::Write(stripes) => {
                    let hold = fixture.store.hold(&org());
                    writers.push((fixture.import(&hold, &striped(&stripes)), hold));
                }
                Step::Commit => ledger.extend(writers.pop().map(|(file, _)| root(&org(), &[file]))),
                Step::Delete => drop(ledger.pop()),
                Step::BeginCollection => collection = Some((fixture.store.begin_collection(), ledger.clone())),
                Step::Sweep => drop(collection.take().map(|(collection, roots)| collection.sweep(&org(), &roots).unwrap())),
            }
            prop_assert_eq!(fixture.store.verify(&ledger).damaged, []);
        }
        drop((writers, collection));
        prop_assert!(!fixture.sweep(&org(), &[]).spared);
        prop_assert_eq!(fixture.store.scopes().unwrap(), []);
    }

    #[test]
    fn a_manifest_is_taken_only_if_its_chunks_are_in_order_and_inside(offsets in prop::collection::vec(0..9u64, 0..4)) {
        let chunks = offsets.iter().map(|half| (half * CHUNK_BYTES / 2, Digest::of(b""))).collect();
        let is_sound = offsets.is_sorted_by(|a, b| a < b) && offsets.iter().all(|half| half % 2 == 0 && *half < 6);
        prop_assert_eq!(Manifest::decode(&Manifest::new(3 * CHUNK_BYTES, chunks).encode()).is_ok(), is_sound);
    }
}

#[test]
fn damage_is_named_and_never_served() {
    let fixture = Fixture::new(u64::MAX);
    let store = &fixture.store;
    let file = fixture.put(&org(), b"precious");
    let damage = |path: &Path, bytes: &[u8]| {
        fs::write(path.with_extension("new"), bytes).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    };
    let image = store.hold(&org()).image(file).unwrap().path;
    damage(&image, b"tampered");
    assert_eq!(fixture.read(&org(), file).unwrap(), b"precious");

    fs::remove_file(image).unwrap();
    let chunk = Digest::of(b"precious");
    damage(&store.path(&org(), Area::Chunks, chunk), &zstd::bulk::compress(b"tampered", 1).unwrap());
    let error = fixture.read(&org(), file).unwrap_err().to_string();
    assert!(error.contains(&format!("{chunk} is corrupt")), "{error}");
    let roots = [root(&org(), &[file])];
    assert_eq!(store.verify(&roots).damaged, [mayfly_types::Damage { error, affects: vec![roots[0].name.clone()] }]);
    assert_eq!(fixture.count(&org(), Area::Images), 0);

    fixture.put(&org(), b"precious");
    assert_eq!(fixture.read(&org(), file).unwrap(), b"precious");
}

#[test]
fn a_scope_shares_the_systems_chunks_and_nobody_elses() {
    let fixture = Fixture::new(0);
    let system = OrgId::system();
    let other = OrgId::generate();
    fixture.put(&system, &striped(&[1, 2]));
    let [older, newer] = [[1, 3, 4], [1, 3, 5]].map(|stripes| fixture.put(&org(), &striped(&stripes)));
    assert!(fixture.read(&other, older).is_err());
    fixture.put(&other, &striped(&[3]));
    assert_eq!([&system, &org(), &other].map(|scope| fixture.count(scope, Area::Chunks)), [2, 3, 1]);

    // What the two share is the older one's until that goes.
    let roots = [older, newer].map(|file| root(&org(), &[file]));
    let held = fixture.sweep(&org(), &roots).held;
    assert_eq!(held[0].0, 2 * held[1].0);
    assert_eq!(fixture.sweep(&org(), &roots[1..]).held[0], held[0]);
    fixture.sweep(&system, &roots[1..]);
    assert_eq!([&system, &org()].map(|scope| fixture.count(scope, Area::Chunks)), [1, 2]);
    assert!(fixture.read(&org(), newer).unwrap() == striped(&[1, 3, 5]));

    let remote = [Root { is_remote: true, ..roots[1].clone() }];
    fixture.sweep(&org(), &remote);
    fixture.sweep(&system, &remote);
    assert_eq!([Area::Chunks, Area::Images, Area::Manifests].map(|area| fixture.count(&org(), area)), [0, 0, 1]);
    assert_eq!(fixture.count(&system, Area::Chunks), 1);
}

#[test]
fn the_cache_keeps_what_is_in_use_and_the_latest_of_the_rest() {
    let fixture = Fixture::new(2 * CHUNK_BYTES);
    let hold = fixture.store.hold(&org());
    let image = |byte| hold.image(fixture.import(&hold, &striped(&[byte]))).unwrap();
    let in_use = image(1);
    let paths = [2, 3, 4, 2].map(|byte| image(byte).path);
    fixture.store.evict_images().unwrap();
    assert!(in_use.path.exists());
    assert_eq!(paths.map(|path| path.exists()), [true, false, true, true]);
}
