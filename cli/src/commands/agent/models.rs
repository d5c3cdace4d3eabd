//! Models, and the credits that pay for them.

use anyhow::Result;
use clap::{Args, Subcommand};
use mayfly_types::{AddCredits, Credits, CreditsOf, Micros, Model, ModelApi, Posting, RegisterModel, wire_name};
use reqwest::Method;

use crate::args::values::{from_environment, money};
use crate::client::{self, Client};
use crate::ui::print::{self, Printer};

#[derive(Args)]
pub struct Add {
    name: String,
    #[arg(long)]
    api: ModelApi,
    /// What that vendor's SDK takes, such as http://10.0.0.5:8080/v1
    #[arg(long, value_name = "URL")]
    base_url: String,
    /// The variable of yours that holds its key
    #[arg(long, value_name = "VARIABLE", value_parser = from_environment)]
    key_env: Option<String>,
    /// What the server calls it [default: its name]
    #[arg(long)]
    model: Option<String>,
    /// The price of a million tokens of input
    #[arg(long, value_name = "AMOUNT", value_parser = money, default_value = "0")]
    input_price: Micros,
    /// The price of a million tokens of output
    #[arg(long, value_name = "AMOUNT", value_parser = money, default_value = "0")]
    output_price: Micros,
    /// Its server keeps nothing of what it is sent
    #[arg(long)]
    zero_retention: bool,
    /// [default: 128000]
    #[arg(long, value_name = "COUNT")]
    context_tokens: Option<u64>,
    /// For one reply [default: 4096]
    #[arg(long, value_name = "COUNT")]
    max_output_tokens: Option<u64>,
    /// Its server knows only max_tokens, and would ignore max_completion_tokens
    #[arg(long)]
    legacy_max_tokens: bool,
}

#[derive(Subcommand)]
pub enum Models {
    /// Register a model, for every organization of the host
    Add(Add),
    /// List models
    Ls,
    /// Remove models, with their keys
    Rm {
        #[arg(required = true)]
        models: Vec<String>,
    },
}

fn describe(all: &[Model]) -> String {
    let row = |one: &Model| {
        let [input, output] = [one.input_micros_per_mtok, one.output_micros_per_mtok].map(|price| price.to_string());
        let retention = if one.zero_retention { "zero" } else { "-" };
        [one.name.clone(), wire_name(&one.api), input, output, one.context_tokens.to_string(), retention.into()]
    };
    print::table(["NAME", "API", "INPUT/MTOK", "OUTPUT/MTOK", "CONTEXT", "RETENTION"], all.iter().map(row))
}

impl Models {
    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        match self {
            Self::Add(add) => {
                let request = RegisterModel {
                    name: add.name,
                    api: add.api,
                    base_url: add.base_url,
                    api_key: add.key_env,
                    model: add.model,
                    input_micros_per_mtok: add.input_price,
                    output_micros_per_mtok: add.output_price,
                    zero_retention: add.zero_retention,
                    context_tokens: add.context_tokens,
                    max_output_tokens: add.max_output_tokens,
                    legacy_max_tokens: add.legacy_max_tokens,
                };
                out.show(&client.post(&["models"]).json(&request).fetch().await?, |one| {
                    describe(std::slice::from_ref(one))
                })
            }
            Self::Ls => out.show(&client.get(&["models"]).fetch::<Vec<_>>().await?, |all| describe(all)),
            Self::Rm { models } => {
                Ok(client::each(&models, "Removing", |name| client.call(Method::DELETE, &["models", name])).await?)
            }
        }
    }
}

#[derive(Subcommand)]
enum Action {
    /// Add to them
    Add {
        #[arg(value_parser = money)]
        amount: Micros,
    },
    /// List every grant, reservation and settlement
    Ledger,
}

#[derive(Args)]
pub struct Account {
    #[command(subcommand)]
    action: Option<Action>,
    /// Another organization
    #[arg(long, global = true)]
    org: Option<String>,
}

fn describe_postings(all: &[Posting]) -> String {
    let row = |Posting { transaction, at, run, account, amount_micros }: &Posting| {
        let amount = format!("{}{}", if *amount_micros < 0 { '-' } else { '+' }, Micros(amount_micros.unsigned_abs()));
        [transaction.to_string(), print::time(*at), wire_name(account), amount, run.clone().unwrap_or_default()]
    };
    print::table(["TRANSACTION", "AT", "ACCOUNT", "AMOUNT", "RUN"], all.iter().map(row))
}

impl Account {
    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        let call = match (self.action, self.org) {
            (None, org) => client.get(&["credits"]).query(&CreditsOf { org }),
            (Some(Action::Add { amount }), org) => {
                client.post(&["credits"]).json(&AddCredits { amount_micros: amount, org })
            }
            (Some(Action::Ledger), org) => {
                let all: Vec<_> = client.get(&["credits", "postings"]).query(&CreditsOf { org }).fetch().await?;
                return out.show(&all, |all| describe_postings(all));
            }
        };
        out.show(&call.fetch().await?, |Credits { balance_micros, reserved_micros }| {
            print::table(["BALANCE", "RESERVED"], [[balance_micros.to_string(), reserved_micros.to_string()]])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amount_is_read_exactly_or_refused() {
        assert_eq!(["2", "2.5", ".000001", "0"].map(|text| money(text).unwrap().0), [2_000_000, 2_500_000, 1, 0]);
        assert!(
            ["", ".", "-1", "+1", "1,50", "1e3", "0.0000001", "1.2.3", "99999999999999999"]
                .iter()
                .all(|text| money(text).is_err())
        );
    }
}
