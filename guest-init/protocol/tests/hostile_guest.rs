//! Seeded fuzzing of all that the host decodes from a guest: the link, HTTP/2, frames and messages together.

#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use mayfly_protocol::frame::{Frame, Stream};
use mayfly_protocol::link::greeting;
use mayfly_protocol::{Guest, Meters, Reply, Request};
use proptest::collection::vec;
use proptest::prelude::*;
use tokio::io::AsyncWriteExt;

const NONCE: [u8; 16] = [7; 16];
const MAX_HEAP: usize = 4 << 20;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn h2(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// The greeting, empty settings, and status 200 on the host's two calls.
fn opening() -> Vec<u8> {
    [greeting(NONCE).to_vec(), h2(4, 0, 0, &[]), h2(1, 4, 1, &[0x88]), h2(1, 4, 3, &[0x88])].concat()
}

/// Plays `script`, then `flood` many times, to a host that reads one call and never reads another. Gives how many
/// frames the first yielded, and the most heap that the host used.
fn play(script: &[u8], flood: &[u8], times: usize) -> (usize, usize) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let frames = runtime.block_on(async {
        let (host, guest) = tokio::io::duplex(64 * 1024);
        let (mut from_host, mut to_host) = tokio::io::split(guest);
        tokio::spawn(async move { tokio::io::copy(&mut from_host, &mut tokio::io::sink()).await });
        let (session, connection) = Guest::connect(host, NONCE).await.unwrap();
        let connection = tokio::spawn(connection);
        let (_sender, mut read) = session.open(&Request::Meters).await.unwrap();
        let _unread = session.open(&Request::Meters).await.unwrap();
        let reader = tokio::spawn(async move {
            let mut frames = 0;
            while read.next().await.is_ok() {
                frames += 1;
            }
            frames
        });
        tokio::task::yield_now().await;
        let feed = async {
            for piece in std::iter::once(script).chain(std::iter::repeat_n(flood, times)) {
                to_host.write_all(piece).await?;
            }
            to_host.shutdown().await
        };
        // The host may hang up early. What it may not do is panic, or never finish.
        let (_fed, broken) = tokio::join!(feed, connection);
        broken.unwrap();
        reader.await.unwrap()
    });
    (frames, PEAK.load(Relaxed) - before)
}

fn piece() -> impl Strategy<Value = Vec<u8>> {
    let noise = || vec(any::<u8>(), 0..300);
    let inner = prop_oneof![
        Just(Frame::Message(Reply::Meters(Meters::default())).encode().unwrap().to_vec()),
        noise().prop_map(|bytes| Frame::<()>::Bytes(Stream::Data, bytes.into()).encode().unwrap().to_vec()),
        r#"[\[\]{}":,0-9e-]{0,200}|\[{250}"#.prop_map(|json| [
            &[0][..],
            &251u32.to_le_bytes(),
            format!("{json:251}").as_bytes()
        ]
        .concat()),
        (0..5u8, any::<u32>(), 0..32u32).prop_map(|(kind, length, shift)| [
            &[kind][..],
            &(length >> shift).to_le_bytes()
        ]
        .concat()),
        noise(),
    ];
    prop_oneof![
        8 => (prop_oneof![Just(1), Just(3)], inner).prop_map(|(stream, payload)| h2(0, 0, stream, &payload)),
        2 => (0..11u8, any::<u8>(), 0..6u32, vec(any::<u8>(), 0..13)).prop_map(|(kind, flags, stream, payload)| h2(kind, flags, stream, &payload)),
        1 => noise(),
    ]
}

/// One test, because the allocator's counts are the whole program's.
#[test]
fn nothing_that_a_guest_sends_panics_the_host_or_makes_it_hold_much() {
    let honest = h2(0, 0, 1, &Frame::Message(Reply::Done).encode().unwrap());
    assert_eq!(play(&opening(), &honest, 5).0, 5, "the script does not reach the decoder");

    let endless_headers = [greeting(NONCE).to_vec(), h2(4, 0, 0, &[]), h2(1, 0, 1, &[0x88])].concat();
    for (script, flood) in [
        (opening(), h2(0, 0, 3, &[1])),
        (opening(), h2(0, 0, 3, &[])),
        (opening(), h2(0, 0, 3, &[1; 300])),
        (opening(), h2(6, 0, 0, &[0; 8])),
        (endless_headers, h2(9, 0, 1, b"\x00\x01a\x01b")),
        (Vec::new(), vec![9; 300]),
    ] {
        let (_, heap) = play(&script, &flood, 50_000);
        assert!(heap < MAX_HEAP, "{heap} bytes for {flood:?}");
    }

    let mutations = vec((any::<prop::sample::Index>(), any::<u8>()), 0..3);
    proptest!(ProptestConfig::with_cases(3000), |(pieces in vec(piece(), 0..12), mutations in mutations, flood in piece(), times in 0..40usize)| {
        let mut script = [opening(), pieces.concat()].concat();
        for (index, byte) in mutations {
            *index.get_mut(&mut script) = byte;
        }
        let (_, heap) = play(&script, &flood, times);
        prop_assert!(heap < MAX_HEAP, "{} bytes", heap);
    });
}
