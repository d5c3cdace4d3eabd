//! Other people's clients and servers, pointed at a rig.

use std::net::TcpStream;
use std::process::Command;

use mayfly_qemu_tests::appliance::Owned;
use mayfly_qemu_tests::{Rig, URL, eventually};
use serde_json::json;

pub const LOOPBACK: [&str; 2] = ["--allow-outbound", "127.0.0.1/32"];

pub const TOKEN: &str = "tok-5ecret/+value";

pub fn script(rig: &Rig, name: &str) -> Option<Command> {
    let mut python = rig.python()?;
    python.arg(format!("{}/python/{name}.py", env!("CARGO_MANIFEST_DIR")));
    Some(python)
}

/// Starts an MCP server, and saves it as the connection `crm`.
pub fn mcp_server(rig: &Rig) -> Option<Owned> {
    let server = Owned::start(script(rig, "mcp_server")?.args(["8765", TOKEN]));
    let headers = json!({"Authorization": format!("Bearer {TOKEN}")});
    let connection = json!({"name": "crm", "type": "mcp", "url": "http://127.0.0.1:8765/mcp", "headers": headers});
    rig.api().post("/v1/connections", connection).expect(201);
    eventually("the MCP server listens", || TcpStream::connect("127.0.0.1:8765"));
    Some(server)
}

/// Points an E2B SDK at the rig. The key is spelt as older SDKs insist.
pub fn point_at<'a>(rig: &Rig, sdk: &'a mut Command) -> &'a mut Command {
    let urls = ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"].map(|name| (name, URL));
    sdk.envs(urls).env("E2B_DOMAIN", "localhost:7878").env("E2B_API_KEY", rig.api().key.replace("mf_", "e2b_"))
}
