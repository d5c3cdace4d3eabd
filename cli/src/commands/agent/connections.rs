//! Saving connections, and naming them for a run or a sandbox.

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use mayfly_types::{ConnectionType, CreateConnection, SavedConnection, wire_name};
use reqwest::Method;

use crate::args::values::{from_environment, pair};
use crate::client::{self, Client};
use crate::ui::print::{self, Printer};

#[derive(Args)]
pub struct Add {
    name: String,
    /// An API's base, or an MCP server's endpoint
    #[arg(id = "server", value_name = "URL")]
    url: String,
    /// It is an MCP server
    #[arg(long)]
    mcp: bool,
    /// The variable of yours that holds its bearer token
    #[arg(long, value_name = "VARIABLE", value_parser = from_environment)]
    token_env: Option<String>,
    /// A header, and the variable of yours that holds its value (repeatable)
    #[arg(long, value_name = "HEADER=VARIABLE", value_parser = pair)]
    header_env: Vec<(String, String)>,
    /// A header whose value is no secret (repeatable)
    #[arg(long, value_name = "HEADER=VALUE", value_parser = pair)]
    header: Vec<(String, String)>,
    /// The methods that may be used [default: GET,HEAD]
    #[arg(long, value_delimiter = ',', conflicts_with = "mcp")]
    methods: Option<Vec<String>>,
    /// The paths that may be called; * is one segment, or at the end all the rest [default: all]
    #[arg(long, value_delimiter = ',', conflicts_with = "mcp")]
    paths: Option<Vec<String>>,
    /// The tools that may be called [default: all]
    #[arg(long, value_delimiter = ',', requires = "mcp")]
    tools: Option<Vec<String>>,
    /// Tells an agent what it is for
    #[arg(long)]
    description: Option<String>,
}

#[derive(Subcommand)]
pub enum Connections {
    /// Save an HTTP API or an MCP server, with its credentials
    Add(Box<Add>),
    /// List connections
    Ls,
    /// Delete connections, with their credentials
    Rm {
        #[arg(required = true)]
        connections: Vec<String>,
    },
}

fn describe(all: &[SavedConnection]) -> String {
    let row = |one: &SavedConnection| {
        let rules = [&one.methods, &one.paths, &one.tools].into_iter().flatten().map(|list| list.join(","));
        let rules = Some(rules.collect::<Vec<_>>().join(" ")).filter(|rules| !rules.is_empty()).unwrap_or("all".into());
        [one.name.clone(), wire_name(&one.kind), rules, one.header_names.join(","), one.owner.clone()]
    };
    print::table(["NAME", "TYPE", "ALLOWS", "HEADERS", "OWNER"], all.iter().map(row))
}

impl Add {
    fn request(self) -> Result<CreateConnection> {
        let Self { name, url, mcp, token_env, header_env, header, methods, paths, tools, description } = self;
        let secret = header_env.into_iter().map(|(name, variable)| Ok((name, from_environment(&variable)?)));
        let token = token_env.map(|token| ("Authorization".into(), format!("Bearer {token}")));
        let all: Vec<_> = secret.chain(header.into_iter().chain(token).map(Ok)).collect::<Result<_>>()?;
        let count = all.len();
        let headers = std::collections::BTreeMap::from_iter(all);
        ensure!(headers.len() == count, "a header is given twice");
        let kind = if mcp { ConnectionType::Mcp } else { ConnectionType::Http };
        Ok(CreateConnection { name, kind, url, headers, description, methods, paths, tools })
    }
}

impl Connections {
    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        match self {
            Self::Add(add) => out.show(&client.post(&["connections"]).json(&add.request()?).fetch().await?, |one| {
                describe(std::slice::from_ref(one))
            }),
            Self::Ls => out.show(&client.get(&["connections"]).fetch::<Vec<_>>().await?, |all| describe(all)),
            Self::Rm { connections } => {
                Ok(client::each(&connections, "Deleting", |name| client.call(Method::DELETE, &["connections", name]))
                    .await?)
            }
        }
    }
}
