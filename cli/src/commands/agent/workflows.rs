//! Workflows, and the schedules that start them.

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use jiff::Timestamp;
use mayfly_types::{
    Code, CreateSchedule, Micros, Missed, Overlap, PreviewSchedule, Run, SaveWorkflow, Schedule, ScheduledStart,
    Workflow, wire_name,
};
use reqwest::Method;
use serde_json::Value;

use crate::args::values::{json, money};
use crate::client::{self, Client};
use crate::commands::agent::task::Task;
use crate::ui::print::{self, Printer};

#[derive(Args)]
pub struct Save {
    name: String,
    #[command(flatten)]
    task: Task,
    /// Tells people and MCP clients what it does
    #[arg(long)]
    description: Option<String>,
    /// A JSON Schema that its input must match, or @FILE
    #[arg(long, value_name = "JSON", value_parser = json)]
    input_schema: Option<Value>,
}

#[derive(Subcommand)]
pub enum Workflows {
    /// Save a workflow, in place of any with its name. `mayfly agent run --workflow NAME` starts it
    Save(Box<Save>),
    /// List workflows; with --json, their whole definitions
    Ls,
    /// Delete workflows
    Rm {
        #[arg(required = true)]
        workflows: Vec<String>,
    },
}

fn describe_workflows(all: &[Workflow]) -> String {
    let row = |Workflow { definition: SaveWorkflow { name, description, run, .. }, owner, .. }: &Workflow| {
        let model = run.model.clone().unwrap_or_default();
        let budget = run.max_cost_micros.unwrap_or_default().to_string();
        [name.clone(), model, budget, owner.clone(), format!("{:.60}", description.as_deref().unwrap_or_default())]
    };
    print::table(["NAME", "MODEL", "BUDGET", "OWNER", ""], all.iter().map(row))
}

impl Save {
    async fn send(self, client: &Client) -> Result<Workflow> {
        let Self { name, task, description, input_schema } = self;
        let (mut run, large) = task.request()?;
        ensure!(
            large.is_empty(),
            "a workflow holds up to 2 MiB of files: put more in a template, or give them to each run"
        );
        let workflow = SaveWorkflow { name, description, input_schema, output_schema: run.output_schema.take(), run };
        match client.post(&["workflows"]).json(&workflow).fetch().await {
            Err(error) if error.code() == Some(Code::Conflict) => {
                Ok(client.call(Method::PUT, &["workflows", &workflow.name]).json(&workflow).fetch().await?)
            }
            saved => Ok(saved?),
        }
    }
}

impl Workflows {
    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        match self {
            Self::Save(save) => {
                out.show(&save.send(client).await?, |one| describe_workflows(std::slice::from_ref(one)))
            }
            Self::Ls => out.show(&client.get(&["workflows"]).fetch::<Vec<_>>().await?, |all| describe_workflows(all)),
            Self::Rm { workflows } => {
                Ok(client::each(&workflows, "Deleting", |name| client.call(Method::DELETE, &["workflows", name]))
                    .await?)
            }
        }
    }
}

#[derive(Args)]
pub struct When {
    /// Five fields, or six with seconds first, such as '30 2 * * MON-FRI'
    cron: String,
    /// Such as Europe/Madrid [default: UTC]
    #[arg(long)]
    timezone: Option<String>,
}

#[derive(Subcommand)]
pub enum Schedules {
    /// Start a workflow by a cron pattern
    Create {
        name: String,
        #[command(flatten)]
        when: When,
        #[arg(short, long)]
        workflow: String,
        /// JSON for the workflow, or @FILE
        #[arg(long, value_name = "JSON", value_parser = json)]
        input: Option<Value>,
        /// The most that each run may cost [default: the workflow's]
        #[arg(long, value_name = "AMOUNT", value_parser = money)]
        budget: Option<Micros>,
        /// For a start that is due while its last run is going
        #[arg(long, default_value = "skip")]
        overlap: Overlap,
        /// For starts that were due while the supervisor was down
        #[arg(long, default_value = "skip")]
        missed: Missed,
    },
    /// Print the next starts of a pattern
    Preview {
        #[command(flatten)]
        when: When,
        #[arg(short = 'n', long)]
        count: Option<u64>,
    },
    /// List schedules
    Ls,
    /// List what came of a schedule's starts
    Starts { schedule: String },
    /// Pause a schedule
    Pause { schedule: String },
    /// Resume a schedule, with your key
    Resume { schedule: String },
    /// Start a schedule's run now, and print its id
    Run { schedule: String },
    /// Delete schedules
    Rm {
        #[arg(required = true)]
        schedules: Vec<String>,
    },
}

fn describe_schedules(all: &[Schedule]) -> String {
    let row = |Schedule { definition: one, paused, next_at, .. }: &Schedule| {
        let next = next_at.map_or(if *paused { "paused" } else { "never" }.into(), print::time);
        [one.name.clone(), one.workflow.clone(), one.cron.clone(), one.timezone.clone().unwrap_or("UTC".into()), next]
    };
    print::table(["NAME", "WORKFLOW", "CRON", "TIME ZONE", "NEXT"], all.iter().map(row))
}

fn describe_starts(all: &[ScheduledStart]) -> String {
    let row = |ScheduledStart { due_at, outcome, error, run, status, cost_micros }: &ScheduledStart| {
        let outcome = status.as_ref().map_or(wire_name(outcome), wire_name);
        let cost = cost_micros.map(|cost| cost.to_string());
        [print::time(*due_at), outcome, cost.unwrap_or_default(), run.clone().or(error.clone()).unwrap_or_default()]
    };
    print::table(["DUE", "OUTCOME", "COST", ""], all.iter().map(row))
}

impl Schedules {
    pub async fn run(self, client: &Client, out: Printer) -> Result<()> {
        let changed = match self {
            Self::Create { name, when: When { cron, timezone }, workflow, input, budget, overlap, missed } => {
                let request =
                    CreateSchedule { name, workflow, cron, timezone, input, max_cost_micros: budget, overlap, missed };
                client.post(&["schedules"]).json(&request)
            }
            Self::Pause { schedule } => client.post(&["schedules", &schedule, "pause"]),
            Self::Resume { schedule } => client.post(&["schedules", &schedule, "resume"]),
            Self::Preview { when: When { cron, timezone }, count } => {
                let call = client.post(&["schedules", "preview"]).json(&PreviewSchedule {
                    cron,
                    timezone,
                    after: None,
                    count,
                });
                return out.show(&call.fetch::<Vec<Timestamp>>().await?, |all| {
                    all.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
                });
            }
            Self::Ls => {
                return out.show(&client.get(&["schedules"]).fetch::<Vec<_>>().await?, |all| describe_schedules(all));
            }
            Self::Starts { schedule } => {
                return out.show(&client.get(&["schedules", &schedule, "starts"]).fetch::<Vec<_>>().await?, |all| {
                    describe_starts(all)
                });
            }
            Self::Run { schedule } => {
                return out
                    .show(&client.post(&["schedules", &schedule, "run"]).fetch::<Run>().await?, |run| run.id.clone());
            }
            Self::Rm { schedules } => {
                return Ok(client::each(&schedules, "Deleting", |name| {
                    client.call(Method::DELETE, &["schedules", name])
                })
                .await?);
            }
        };
        out.show(&changed.fetch().await?, |one| describe_schedules(std::slice::from_ref(one)))
    }
}
