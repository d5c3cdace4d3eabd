//! Bytes through files, exec, the preview proxy and the store, each beside its plain counterpart.

use std::time::{Duration, Instant};

use anyhow::Result;
use mayfly_protocol::frame::{Frame, Stream};
use mayfly_protocol::{Command, Guest, Program, Reply, Request};
use mayfly_qemu_tests::{Rig, Sandbox, until};
use reqwest::blocking::RequestBuilder;
use serde_json::json;

use crate::bare::{Bare, Restored};
use crate::measure::{SCRIPT, runtime, serving, time_of, timed};
use crate::table::Table;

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
    let request = Request::WriteFile { path: "/big".into(), mode: None, user: None, modified: None };
    let (mut sender, mut call) = guest.open(&request).await?;
    call.reply().await?;
    sender.bytes(Stream::Data, content.into()).await?;
    sender.end().await?;
    call.reply().await?;
    Ok(began.elapsed())
}

/// Times a download and a command's output, with no supervisor on the way.
async fn on_the_raw_channel(Restored { guest, .. }: Restored) -> Result<[Duration; 2]> {
    upload_raw(&guest).await?;
    let command = Command { hold: true, ..Command::new(Program::Shell(print_small())) };
    let download = receive(&guest, Request::ReadFile { path: "/big".into() }).await?;
    let output = receive(&guest, Request::Start { id: "second".into(), command, attach: true }).await?;
    Ok([download, output])
}

fn upload(sandbox: &Sandbox) -> Duration {
    let content = text();
    time_of(|| sandbox.put_file("path=/big", content).expect(200))
}

/// Times a download and a command's output through the API.
fn through_the_api(sandbox: &Sandbox) -> Result<[Duration; 2]> {
    let request = |method, rest| sandbox.api.request(method, &sandbox.path(rest));
    upload(sandbox);
    let download = fetch(request("GET", "/fs?path=/big"), LARGE)?;
    let output = fetch(request("POST", "/exec/stream").json(&json!({"cmd": print_small()})), SMALL)?;
    Ok([download, output])
}

/// Times a page through the preview proxy, and the same page by curl in the guest.
fn preview(sandbox: &Sandbox) -> Result<[Duration; 2]> {
    sandbox.sh(&format!("{} >/small", print_small()));
    sandbox.spawn(json!({"cmd": "cd /; python -m http.server"}));
    until("it listens", || sandbox.succeeds("curl --silent --head localhost:8000/small"));
    let visit = sandbox.api.request("GET", "/small").header("Host", format!("8000-{}.mayfly.test", sandbox.id));
    let inside = sandbox.sh("curl --silent --fail --output /dev/null --write-out '%{time_total}' localhost:8000/small");
    let proxied = fetch(visit, SMALL)?;
    Ok([proxied, Duration::from_secs_f64(inside.parse()?)])
}

/// Times a snapshot, and then compressing, hashing and syncing as many bytes with plain tools. The guest's random bytes
/// are in its snapshot twice: on the disk, and in the page cache.
fn store(rig: &Rig) -> [Duration; 2] {
    let sandbox = rig.create();
    let scratch = &rig.scratch;
    sandbox.sh(&format!("head -c {SMALL} /dev/urandom >/file; sync"));
    let ours = time_of(|| sandbox.snapshot());
    sandbox.delete("?snapshots=delete").expect(200);
    rig.sh(&format!("cd {scratch:?}; head -c {} /dev/urandom >file; sync file", 2 * SMALL));
    let plain = time_of(|| rig.sh(&format!("cd {scratch:?}; zstd -qf file; openssl sha256 file; sync file.zst")));
    [ours, plain]
}

/// Compares an upload through the API with one on the raw channel. Each guest has run one command before.
pub fn report_upload(count: usize) -> Result<()> {
    let rig = serving(&[]);
    let runtime = runtime()?;
    let bare = Bare::new(&rig)?;
    let table = Table::of(count, |table| {
        let sandbox = rig.create();
        sandbox.sh(SCRIPT);
        let ours = upload(&sandbox);
        sandbox.destroy();
        let work = async |restored: Restored| upload_raw(&restored.guest).await;
        let raw = runtime.block_on(bare.after_first_command(&rig, work))?;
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
        let [download, output] = through_the_api(&sandbox)?;
        let previewed = preview(&sandbox)?;
        sandbox.destroy();
        let [raw_download, raw_output] = runtime()?.block_on(bare.after_first_command(&rig, on_the_raw_channel))?;
        let stored = store(&rig);

        let pairs = [[download, raw_download], [output, raw_output], previewed, stored];
        for (kind, times) in KINDS.into_iter().zip(pairs) {
            table.add(kind, WAYS, times);
        }
        Ok(())
    })?;
    for kind in KINDS {
        table.compare(&format!("{kind}: mayfly"), &format!("{kind}: plain"));
    }
    rig.assert_clean();
    Ok(())
}
