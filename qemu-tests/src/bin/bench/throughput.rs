//! Bytes through files, exec, the preview proxy and the store, each beside its plain counterpart.

use std::time::{Duration, Instant};

use anyhow::Result;
use mayfly_protocol::frame::{Frame, Stream};
use mayfly_protocol::{Command, Guest, Program, Reply, Request};
use mayfly_qemu_tests::{Rig, Sandbox, until};
use reqwest::blocking::RequestBuilder;
use serde_json::json;

use crate::bare::Bare;
use crate::{SCRIPT, Table, runtime, serving, timed};

const LARGE: usize = 256 << 20;
const SMALL: usize = 32 << 20;
const WAYS: [&str; 2] = ["mayfly", "plain"];
const KINDS: [&str; 4] = ["download of 256 MiB", "output of 32 MiB", "preview of 32 MiB", "store of 2 x 32 MiB"];

fn text() -> Vec<u8> {
    "0123456789abcde\n".repeat(LARGE / 16).into()
}

fn print_small() -> String {
    format!("head -c {SMALL} /big")
}

/// Gives the time that a body of at least this length takes to arrive.
fn fetch(request: RequestBuilder, length: usize) -> Result<Duration> {
    let (got, took) = timed(|| request.send()?.error_for_status()?.copy_to(&mut std::io::sink()));
    anyhow::ensure!(got? >= length as u64, "the body is short");
    Ok(took)
}

async fn receive(guest: &Guest, request: Request) -> Result<Duration> {
    let began = Instant::now();
    let (_sender, mut call) = guest.open(&request).await?;
    while !matches!(call.next().await?, Frame::End | Frame::Message(Reply::Exited(_))) {}
    Ok(began.elapsed())
}

async fn upload_raw(guest: &Guest) -> Result<Duration> {
    let content = text();
    let began = Instant::now();
    let (mut sender, mut call) =
        guest.open(&Request::WriteFile { path: "/big".into(), mode: None, user: None }).await?;
    call.reply().await?;
    sender.bytes(Stream::Data, content.into()).await?;
    sender.end().await?;
    call.reply().await?;
    Ok(began.elapsed())
}

/// A download and a command's output, with no supervisor on the way.
async fn on_the_raw_channel(guest: Guest, _: u32) -> Result<[Duration; 2]> {
    upload_raw(&guest).await?;
    let command = Command { hold: true, ..Command::new(Program::Shell(print_small())) };
    let download = receive(&guest, Request::ReadFile { path: "/big".into() }).await?;
    Ok([download, receive(&guest, Request::Start { id: "second".into(), command, attach: true }).await?])
}

fn upload(sandbox: &Sandbox) -> Duration {
    let content = text();
    timed(|| sandbox.put_file("path=/big", content).expect(200)).1
}

fn through_the_api(sandbox: &Sandbox) -> Result<[Duration; 2]> {
    let request = |method, rest| sandbox.api.request(method, &sandbox.path(rest));
    upload(sandbox);
    let download = fetch(request("GET", "/fs?path=/big"), LARGE)?;
    Ok([download, fetch(request("POST", "/exec/stream").json(&json!({"cmd": print_small()})), SMALL)?])
}

/// The plain client is curl, in the guest.
fn preview(sandbox: &Sandbox) -> Result<[Duration; 2]> {
    sandbox.sh(&format!("{} >/small", print_small()));
    sandbox.spawn(json!({"cmd": "cd /; python -m http.server"}));
    until("it listens", || sandbox.succeeds("curl --silent --head localhost:8000/small"));
    let visit = sandbox.api.request("GET", "/small").header("Host", format!("8000-{}.mayfly.test", sandbox.id));
    let inside = sandbox.sh("curl --silent --fail --output /dev/null --write-out '%{time_total}' localhost:8000/small");
    Ok([fetch(visit, SMALL)?, Duration::from_secs_f64(inside.parse()?)])
}

/// Random bytes are in a snapshot twice: on the disk, and in the page cache. The plain way compresses, hashes and syncs.
fn store(rig: &Rig) -> [Duration; 2] {
    let sandbox = rig.create();
    let scratch = &rig.scratch;
    sandbox.sh(&format!("head -c {SMALL} /dev/urandom >/file; sync"));
    let (_, ours) = timed(|| sandbox.snapshot());
    sandbox.delete("?snapshots=delete").expect(200);
    rig.sh(&format!("cd {scratch:?}; head -c {} /dev/urandom >file; sync file", 2 * SMALL));
    [ours, timed(|| rig.sh(&format!("cd {scratch:?}; zstd -qf file; openssl sha256 file; sync file.zst"))).1]
}

/// Each guest has run one command before.
pub fn report_upload(count: usize) -> Result<()> {
    let rig = serving(&[]);
    let runtime = runtime()?;
    let bare = Bare::new(&rig)?;
    let table = Table::of(count, |table| {
        let sandbox = rig.create();
        sandbox.sh(SCRIPT);
        let ours = upload(&sandbox);
        sandbox.destroy();
        let (_, raw) = runtime.block_on(bare.run(&rig, async |guest, _| upload_raw(&guest).await))?;
        table.add("upload of 256 MiB", WAYS, [ours, raw]);
        Ok(())
    })?;
    table.compare("upload of 256 MiB: plain", "upload of 256 MiB: mayfly");
    rig.assert_clean();
    Ok(())
}

pub fn report(count: usize) -> Result<()> {
    let rig = serving(&["--preview-suffix", "mayfly.test"]);
    let bare = Bare::new(&rig)?;
    let table = Table::of(count.div_ceil(20), |table| {
        let sandbox = rig.create();
        let ours = through_the_api(&sandbox)?;
        let previewed = preview(&sandbox)?;
        sandbox.destroy();
        let (_, raw) = runtime()?.block_on(bare.run(&rig, on_the_raw_channel))?;
        let pairs = ours.into_iter().zip(raw).map(<[_; 2]>::from).chain([previewed, store(&rig)]);
        KINDS.into_iter().zip(pairs).for_each(|(kind, times)| table.add(kind, WAYS, times));
        Ok(())
    })?;
    KINDS.iter().for_each(|kind| table.compare(&format!("{kind}: mayfly"), &format!("{kind}: plain")));
    rig.assert_clean();
    Ok(())
}
