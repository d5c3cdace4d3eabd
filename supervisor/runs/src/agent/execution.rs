//! The agent loop: ask the model, call the tools that it asks for, and ask again until it has an answer.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use mayfly_broker::{Broker, Screen};
use mayfly_sandbox::{InternalSandbox, Sandboxes};
use mayfly_tenancy::Caller;
use mayfly_types::{ConnectionType, CreateSandbox, Egress, Error, NetworkPolicy, RunContent, RunFailure, RunStatus};
use serde_json::{Value, json};

use crate::agent::plan::{FileSource, Plan};
use crate::agent::tools::offer::{McpServer, Offer, WebAccess};
use crate::agent::tools::toolbox::Toolbox;
use crate::agent::workspace::{NamedFile, Workspace};
use crate::agent::{compute, prompt};
use crate::db::runs::RunRecord;
use crate::llm::client::ModelClient;
use crate::llm::conversation::Conversation;
use crate::llm::dialect::Message;
use crate::rules::failure::{Failure, OrFail};
use crate::rules::schema::Instance;
use crate::shared::files::FileStore;
use crate::shared::journal::{Change, Journal};
use crate::shared::schemas::SchemaChecker;

/// How often a queued run asks again for a sandbox.
const QUEUE_POLL: Duration = Duration::from_secs(1);

/// One run, and what it works with.
pub struct Execution<'a> {
    pub sandboxes: &'a Sandboxes,
    pub broker: &'a Arc<Broker>,
    pub files: &'a FileStore,
    pub schemas: &'a SchemaChecker,
    pub caller: &'a Caller,
    pub journal: &'a Journal,
    pub plan: &'a Plan,
}

impl Execution<'_> {
    /// Does the run's task. The caller must dispose of the run's sandbox afterwards.
    pub async fn run(&self) -> Result<RunContent, Failure> {
        let workspace = self.open_workspace().await?;
        let compute_reserve = compute::start_paying(self.journal, &workspace).await?;
        let task = async {
            let answer = self.converse(&workspace, compute_reserve).await?;
            self.collect_result(&workspace, &answer).await
        };
        tokio::select! {
            biased;
            error = workspace.sandbox.ended() => Err(Failure::new(RunFailure::SandboxFailed, error.error)),
            Err(failure) = compute::keep_paying(self.journal, &workspace) => Err(failure),
            outcome = task => outcome,
        }
    }

    async fn open_workspace(&self) -> Result<Workspace, Failure> {
        let sandbox = self.wait_for_sandbox().await?;
        let id = sandbox.id().clone();
        let start = move |record: &mut RunRecord| {
            record.run.status = RunStatus::Running;
            record.run.sandbox_id = Some(id);
            Change::reported((), "started", json!({"sandbox_id": record.run.sandbox_id}))
        };
        self.journal.commit("run_started", start).await?;
        Ok(Workspace { sandbox })
    }

    /// A run stays queued here while the host or its organization has no room.
    async fn wait_for_sandbox(&self) -> Result<InternalSandbox, Failure> {
        let Journal { id, is_zero_retention, .. } = self.journal;
        let request = CreateSandbox {
            template: self.plan.request.template.clone(),
            network: Some(NetworkPolicy { egress: Egress::None, allow: Vec::new() }),
            metadata: [("mayfly.purpose".into(), id.clone())].into(),
            ..CreateSandbox::default()
        };
        let mut has_reported = false;
        loop {
            match self.sandboxes.open_internal_for_run(self.caller, id, request.clone(), *is_zero_retention).await {
                Err(error) if error.code.invites_retry() => {
                    if !has_reported {
                        self.journal.report("waiting", json!({"why": error.error})).await?;
                        has_reported = true;
                    }
                    tokio::time::sleep(QUEUE_POLL).await;
                }
                opened => return opened.or_fail(RunFailure::SandboxFailed),
            }
        }
    }

    /// Runs the loop, and gives the model's first reply that calls no tool.
    async fn converse(&self, workspace: &Workspace, compute_reserve: u64) -> Result<String, Failure> {
        let plan = self.plan;
        let files = self.load_input_files().await.or_fail(RunFailure::SandboxFailed)?;
        workspace.prepare(&files).await.or_fail(RunFailure::SandboxFailed)?;
        let system_prompt = prompt::system_prompt(&plan.request, &files);
        let task = prompt::task(&plan.request);

        let web = self.open_web(&task, files).await?;
        let servers = self.open_mcp_servers().await.or_fail(RunFailure::ConnectionFailed)?;
        let has_shell = plan.request.shell == Some(true);
        let offer = Offer::new(has_shell, &plan.connections, web.as_ref(), &servers);
        let Offer { tools, specs } = offer.or_fail(RunFailure::ConnectionFailed)?;
        let toolbox =
            Toolbox { journal: self.journal, broker: self.broker, workspace, connections: &plan.connections, tools };

        let mut conversation = Conversation::new(system_prompt, task, specs);
        let client = ModelClient::new(self.journal, &plan.model, &plan.endpoint, compute_reserve)?;
        for step in 1..=plan.max_steps {
            let reply = client.ask(&mut conversation, step).await?;
            if reply.calls.is_empty() {
                return Ok(reply.text);
            }
            // Nobody would read the results of the last step's calls.
            if step < plan.max_steps {
                let results = toolbox.call_all(&reply.calls).await.or_fail(RunFailure::SandboxFailed)?;
                conversation.push(Message::Assistant(reply.message));
                conversation.push(Message::Results(results));
            }
        }
        let why = format!("the model had no result after `max_steps`, which is {}", plan.max_steps);
        Err(Failure::new(RunFailure::StepLimit, why))
    }

    async fn load_input_files(&self) -> Result<Vec<NamedFile>, Error> {
        let mut files = Vec::new();
        for file in &self.plan.files {
            let content = match &file.source {
                FileSource::Inline(content) => content.clone(),
                FileSource::Uploaded(id) => self.files.read(&self.journal.org, id.clone()).await?.content.into(),
            };
            files.push(NamedFile { name: file.name.clone(), content });
        }
        Ok(files)
    }

    /// Opens a browser if the run may read the web. It refuses a URL that carries part of the task or its files.
    async fn open_web(&self, task: &str, files: Vec<NamedFile>) -> Result<Option<WebAccess>, Error> {
        let Some(policy) = self.plan.request.web.as_ref().filter(|web| !web.allow.is_empty()) else { return Ok(None) };
        let scrubber = self.journal.scrubber.clone();
        let task = task.to_owned();
        let index = move || Screen::new(scrubber, &task, files.iter().map(|file| (&*file.name, &*file.content)));
        let screen = tokio::task::spawn_blocking(index).await.map_err(Error::internal)?;
        let browser = self.broker.browser(policy, screen, self.journal.scrubber.clone())?;
        Ok(Some(WebAccess { browser, sites: policy.allow.clone() }))
    }

    async fn open_mcp_servers(&self) -> Result<Vec<McpServer<'_>>, Error> {
        let mut openings = Vec::new();
        for granted in self.plan.connections.iter().filter(|granted| granted.saved.kind == ConnectionType::Mcp) {
            openings.push(async move {
                let session = self.broker.open_mcp(granted).await?;
                Ok(McpServer { granted, session })
            });
        }
        try_join_all(openings).await
    }

    /// Checks the model's answer, and stores the files that it left. Secrets are masked in both.
    async fn collect_result(&self, workspace: &Workspace, answer: &str) -> Result<RunContent, Failure> {
        let output = self.checked_output(answer).await?;
        let mut files = Vec::new();
        for file in workspace.outputs().await.or_fail(RunFailure::InvalidOutput)? {
            let name = self.journal.scrubber.text(&file.name);
            let scrubber = self.journal.scrubber.clone();
            let scrub = move || scrubber.bytes(&file.content);
            let content = tokio::task::spawn_blocking(scrub).await.map_err(Error::internal)?;
            let kept = self.files.keep_output(self.caller, self.journal, name, content).await;
            files.push(kept.or_fail(RunFailure::InvalidOutput)?);
        }
        Ok(RunContent { output: Some(output), files, ..RunContent::default() })
    }

    async fn checked_output(&self, answer: &str) -> Result<Value, Failure> {
        let Some(schema) = &self.plan.request.output_schema else {
            return Ok(self.journal.scrubber.text(answer).into());
        };
        let json = prompt::json_in(answer)
            .map_err(|error| Failure::new(RunFailure::InvalidOutput, format!("the output is not JSON: {error}")))?;
        let output = self.journal.scrubber.json(json);
        let instance = Instance { name: "the output", value: output.clone() };
        let checked = self.schemas.check(&self.journal.org, "output_schema", schema, Some(instance)).await;
        checked.or_fail(RunFailure::InvalidOutput)?;
        Ok(output)
    }
}
