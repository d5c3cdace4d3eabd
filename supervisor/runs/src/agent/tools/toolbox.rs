//! The tools that a run offers its model, and what calling one does.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_broker::{Broker, Browser, Fetched, Granted, HttpRequest, McpSession};
use mayfly_types::{Code, ConnectionType, Error, Result, limits};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::desk::{Desk, INPUT, MAX_RESULT_BYTES, OUTPUT, SCRATCH};
use crate::dialect::{ToolCall, ToolResult, ToolSpec};
use crate::journal::Journal;

/// OpenAI takes no more.
const MAX_TOOLS: usize = 128;
const MAX_CALLS_PER_STEP: usize = 128;
const AT_ONCE: usize = 8;
const MAX_REDIRECTS: usize = 5;
const DEFAULT_SHELL_SECONDS: u64 = 120;
const CONNECTION_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(300);
/// Of a call's arguments, and of its result, in an event.
const MAX_TOLD_BYTES: usize = 4096;

enum Tool<'a> {
    Read,
    Write,
    Shell,
    Http,
    Web(&'a Browser),
    Mcp(&'a Granted, &'a McpSession, &'a str),
}

pub struct Toolbox<'a> {
    journal: &'a Journal,
    broker: &'a Broker,
    desk: &'a Desk,
    connections: &'a [Granted],
    tools: BTreeMap<String, Tool<'a>>,
}

#[derive(Deserialize)]
struct Read {
    path: String,
    offset: Option<u64>,
}

#[derive(Deserialize)]
struct Write {
    path: String,
    content: String,
}

#[derive(Deserialize)]
struct Shell {
    command: String,
    timeout_seconds: Option<u64>,
}

#[derive(Deserialize)]
struct Http {
    connection: String,
    method: Option<String>,
    path: String,
    headers: Option<BTreeMap<String, String>>,
    body: Option<Value>,
}

#[derive(Deserialize)]
struct Fetch {
    url: String,
    offset: Option<usize>,
}

fn arguments<T: DeserializeOwned>(call: &ToolCall) -> Result<T> {
    let text = if call.arguments.trim().is_empty() { "{}" } else { &call.arguments };
    serde_json::from_str(text).map_err(|error| Error::invalid(format!("the arguments: {error}")))
}

/// Each parameter has its name, with `?` if it can be left out, its type and its meaning.
fn spec(name: &str, description: String, parameters: &[(&str, &str, &str)]) -> ToolSpec {
    let property = |(name, kind, meaning): &(&str, &str, &str)| {
        (name.trim_end_matches('?').to_owned(), json!({"type": kind, "description": meaning}))
    };
    let required: Vec<_> = parameters.iter().map(|(name, ..)| name).filter(|name| !name.ends_with('?')).collect();
    let schema = json!({"type": "object", "properties": parameters.iter().map(property).collect::<Value>(), "required": required});
    ToolSpec { name: name.into(), description, schema }
}

fn describe_api(Granted { saved, grants, .. }: &Granted) -> String {
    let lists = grants.iter().flat_map(|grant| [("methods", &grant.methods), ("paths", &grant.paths)]);
    let limits = lists.filter_map(|(what, list)| Some(format!("; only the {what} {}", list.as_ref()?.join(", "))));
    format!(
        "\n- {}: {}{}",
        saved.name,
        saved.description.as_deref().unwrap_or("an HTTP API"),
        limits.collect::<String>()
    )
}

pub fn shorten(mut text: String, limit: usize) -> String {
    if text.len() > limit {
        text.truncate((0..=limit).rfind(|at| text.is_char_boundary(*at)).unwrap_or(0));
        text += &format!("\n[Cut after {} bytes.]", text.len());
    }
    text
}

/// Whether it failed, and its text.
fn mcp_outcome(result: &Value) -> (bool, String) {
    let text = |block: &Value| {
        let text = block["text"].as_str().or(block["resource"]["text"].as_str()).or(block["uri"].as_str());
        text.map_or_else(|| format!("[{} left out]", block["type"].as_str().unwrap_or("content")), Into::into)
    };
    let texts: Vec<String> = result["content"].as_array().into_iter().flatten().map(text).collect();
    (
        result["isError"] == true,
        if texts.is_empty() { result["structuredContent"].to_string() } else { texts.join("\n") },
    )
}

impl<'a> Toolbox<'a> {
    pub fn new(journal: &'a Journal, broker: &'a Broker, desk: &'a Desk, connections: &'a [Granted]) -> Self {
        Self { journal, broker, desk, connections, tools: BTreeMap::new() }
    }

    /// Stocks it, and gives what the model is told of that. `web` has the sites that are allowed.
    pub fn stock(
        &mut self,
        shell: bool,
        web: Option<(&'a Browser, &[String])>,
        servers: &'a [(&'a Granted, McpSession)],
    ) -> Result<Vec<ToolSpec>> {
        let path = ("path", "string", "An absolute path");
        let offset = ("offset?", "integer", "The byte to start at");
        let read = format!("Read a file, or list a directory. The task's files are in {INPUT}.");
        let write = format!("Write a text file in {SCRATCH}, or in {OUTPUT} to hand it back.");
        let mut all = vec![
            (Tool::Read, spec("read_file", read, &[path, offset])),
            (Tool::Write, spec("write_file", write, &[path, ("content", "string", "All of its text")])),
        ];
        if shell {
            let parameters =
                [("command", "string", "A shell script"), ("timeout_seconds?", "integer", "120 by default")];
            all.push((
                Tool::Shell,
                spec("shell", format!("Run a command in {SCRATCH}, on Linux with no network."), &parameters),
            ));
        }
        let apis: String =
            self.connections.iter().filter(|one| one.saved.kind == ConnectionType::Http).map(describe_api).collect();
        if !apis.is_empty() {
            let parameters = [
                ("connection", "string", "Its name"),
                ("method?", "string", "GET by default"),
                ("path", "string", "Begins with /, and may have a query"),
                ("headers?", "object", "Such as Accept and Content-Type"),
                ("body?", "string", "JSON, unless Content-Type says otherwise"),
            ];
            let description =
                format!("Call an API. Its address and credentials are added for you. The connections:{apis}");
            all.push((Tool::Http, spec("http_request", description, &parameters)));
        }
        if let Some((browser, sites)) = web {
            let description = format!("Read a web page as text. Only these sites are allowed: {}", sites.join(", "));
            all.push((
                Tool::Web(browser),
                spec("web_fetch", description, &[("url", "string", "Its whole URL"), offset]),
            ));
        }
        for (granted, session) in servers {
            for tool in &session.tools {
                let name = format!("{}__{}", granted.saved.name, tool.name)
                    .replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
                let is_unfit = name.len() > 64 || all.iter().any(|(_, other)| other.name == name);
                let name = if is_unfit { format!("{name:.56}_{}", all.len()) } else { name };
                let description = shorten(tool.description.clone(), limits::DESCRIPTION_BYTES);
                let schema = tool.input_schema.clone();
                all.push((Tool::Mcp(granted, session, &tool.name), ToolSpec { name, description, schema }));
            }
        }
        limits::at_most("the run", all.len(), MAX_TOOLS, "tools, so give its connections `tools`")?;
        let keep = |(tool, spec): (Tool<'a>, ToolSpec)| {
            self.tools.insert(spec.name.clone(), tool);
            spec
        };
        Ok(all.into_iter().map(keep).collect())
    }

    async fn http(&self, Http { connection, method, path, headers, body }: Http) -> Result<(bool, String)> {
        let granted = self.connections.iter().find(|one| one.saved.name == connection);
        let granted = granted
            .ok_or_else(|| Code::Forbidden.with(format!("this run was not given the connection {connection:.100}")))?;
        let body = body.map(|body| body.as_str().map_or_else(|| body.to_string(), Into::into)).unwrap_or_default();
        let mut headers = Vec::from_iter(headers.unwrap_or_default());
        if !body.is_empty() && !headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("content-type")) {
            headers.push(("content-type".into(), "application/json".into()));
        }
        let request = HttpRequest { method: method.unwrap_or("GET".into()), target: path, headers, body: body.into() };
        let permit = self.broker.permit(granted, request).await?;
        self.journal.charge_tool(self.journal.host.config.price_connection_call.0).await?;
        let mut answer = permit.send().await?;
        let (body, _) = answer.start(MAX_RESULT_BYTES).await?;
        let headers: String = answer.headers.iter().map(|(name, value)| format!("{name}: {value}\n")).collect();
        Ok((answer.status >= 400, format!("HTTP {}\n{headers}\n{}", answer.status, String::from_utf8_lossy(&body))))
    }

    async fn web(&self, browser: &Browser, Fetch { url, offset }: Fetch) -> Result<(bool, String)> {
        let mut url = url.parse().map_err(|error| Error::invalid(format!("`url` is not a URL: {error}")))?;
        for redirects in 0..=MAX_REDIRECTS {
            let redirected = |error: Error| {
                if redirects > 0 { error.code.with(format!("the site redirects, and {error}")) } else { error }
            };
            let permit = browser.permit(url, redirects == 0).await.map_err(redirected)?;
            self.journal.charge_tool(self.journal.host.config.price_web_request.0).await?;
            match browser.fetch(permit).await? {
                Fetched::Redirect(next) => url = next,
                Fetched::Page { status, text } => {
                    let rest = String::from_utf8_lossy(text.as_bytes().get(offset.unwrap_or(0)..).unwrap_or_default());
                    return Ok((status >= 400, format!("HTTP {status}\n\n{rest}")));
                }
            }
        }
        Err(Code::Forbidden.with(format!("the site redirects more than {MAX_REDIRECTS} times")))
    }

    /// Gives whether it failed, and its text. What is forbidden has not been done.
    async fn perform(&self, call: &ToolCall) -> Result<(bool, String)> {
        let late = |_| Code::Timeout.with(format!("no answer came within {CONNECTION_TIMEOUT:?}"));
        match self.tools.get(&call.name).ok_or_else(|| Code::Forbidden.with("this run was not given such a tool"))? {
            Tool::Read => {
                let Read { path, offset } = arguments(call)?;
                Ok((false, self.desk.read(&path, offset.unwrap_or(0)).await?))
            }
            Tool::Write => {
                let Write { path, content } = arguments(call)?;
                self.desk.write(&path, content).await.map(|()| (false, "Written.".into()))
            }
            Tool::Shell => {
                let Shell { command, timeout_seconds } = arguments(call)?;
                let (exit, said) = self.desk.shell(command, timeout_seconds.unwrap_or(DEFAULT_SHELL_SECONDS)).await?;
                let ending =
                    if exit.timed_out { "It timed out".into() } else { format!("Exit code {}", exit.exit_code) };
                Ok((exit.exit_code != 0, format!("{ending}\n{said}")))
            }
            Tool::Http => tokio::time::timeout(CONNECTION_TIMEOUT, self.http(arguments(call)?)).await.map_err(late)?,
            Tool::Web(browser) => self.web(browser, arguments(call)?).await,
            Tool::Mcp(granted, session, name) => {
                let arguments = arguments(call)?;
                self.broker.permit_tool(granted, name).await?;
                self.journal.charge_tool(self.journal.host.config.price_connection_call.0).await?;
                let result = tokio::time::timeout(CONNECTION_TIMEOUT, session.call(granted, name, arguments)).await;
                Ok(mcp_outcome(&result.map_err(late)??))
            }
        }
    }

    /// It fails only if the run cannot go on.
    async fn call(&self, call: &ToolCall) -> Result<ToolResult> {
        // A secret is masked before the cut, which could leave a part of it.
        let brief = |text: &str, limit| shorten(self.journal.scrubber.text(text), limit);
        let id = brief(&call.id, limits::NAME_BYTES);
        let name = brief(&call.name, limits::NAME_BYTES);
        self.journal
            .tell("tool_call", json!({"id": id, "name": name, "arguments": brief(&call.arguments, MAX_TOLD_BYTES)}))
            .await?;
        let (is_refused, (is_error, text)) = match self.perform(call).await {
            Ok(outcome) => (false, outcome),
            Err(error) if matches!(error.code, Code::SandboxEnded | Code::GuestUnresponsive) => return Err(error),
            Err(error) => (error.code == Code::Forbidden, (true, error.error)),
        };
        let told = brief(&text, MAX_TOLD_BYTES);
        match is_refused {
            true => self.journal.tell("tool_refused", json!({"id": id, "name": name, "why": told})).await?,
            false => {
                self.journal
                    .tell("tool_result", json!({"id": id, "name": name, "is_error": is_error, "output": told}))
                    .await?
            }
        }
        let text = brief(&text, MAX_RESULT_BYTES);
        let text = if is_refused {
            format!("Refused: {text}")
        } else if text.is_empty() {
            "(nothing)".into()
        } else {
            text
        };
        Ok(ToolResult { id: call.id.clone(), text, is_error })
    }

    /// Calls in the sandbox go in their order, and the others beside them.
    pub async fn call_all(&self, calls: &[ToolCall]) -> Result<Vec<ToolResult>> {
        let (calls, excess) = calls.split_at(calls.len().min(MAX_CALLS_PER_STEP));
        let is_local =
            |index: &usize| matches!(self.tools.get(&calls[*index].name), Some(Tool::Read | Tool::Write | Tool::Shell));
        let run = |indices: Vec<usize>, at_once| {
            let results = stream::iter(indices)
                .map(move |index| async move { Ok::<_, Error>((index, self.call(&calls[index]).await?)) });
            results.buffer_unordered(at_once).try_collect::<BTreeMap<_, _>>()
        };
        let (local, remote) = (0..calls.len()).partition(is_local);
        let (mut results, others) = tokio::try_join!(run(local, 1), run(remote, AT_ONCE))?;
        results.extend(others);
        let text = format!("Refused: a reply can have only {MAX_CALLS_PER_STEP} calls");
        let refused = excess.iter().map(|call| ToolResult { id: call.id.clone(), text: text.clone(), is_error: true });
        Ok(results.into_values().chain(refused).collect())
    }
}
