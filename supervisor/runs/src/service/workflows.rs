//! Workflows: definitions of runs, kept sealed under a name.

use mayfly_ledger::vault::{Sealed, Vault};
use mayfly_ledger::{Connection, Json, change, rows};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    Callback, Code, CreateRun, Error, OrgId, Result, SaveWorkflow, Workflow, check_volume_name, limits,
};
use serde_json::{Value, json};

use crate::Runs;

/// What the start of a workflow may give.
const OPEN_FIELDS: [&str; 7] =
    ["workflow", "input", "files", "callback", "metadata", "zero_data_retention", "max_cost_micros"];

fn key_owner(org: &OrgId, name: &str) -> String {
    format!("workflow:{org}:{name}")
}

fn select(db: &Connection, vault: &Vault, org: &OrgId, name: Option<&str>) -> mayfly_ledger::Result<Vec<Workflow>> {
    let sql = "SELECT name, sealed FROM workflows WHERE org = ? AND coalesce(name = ?, 1) ORDER BY name";
    let found: Vec<(String, Json<Sealed>)> = rows(db, sql, (org.as_str(), name), |row| Ok((row.get(0)?, row.get(1)?)))?;
    found.iter().map(|(name, Json(sealed))| vault.open(db, &key_owner(org, name), sealed)).collect()
}

pub fn find(db: &Connection, vault: &Vault, org: &OrgId, name: &str) -> mayfly_ledger::Result<Workflow> {
    let absent = || Code::NotFound.with(format!("there is no workflow {:?}", format!("{name:.128}")));
    Ok(select(db, vault, org, Some(name))?.pop().ok_or_else(absent)?)
}

fn shown(mut workflow: Workflow) -> Workflow {
    let callback = &mut workflow.definition.run.callback;
    *callback = callback.take().map(|_| Callback { url: String::new(), secret: String::new() });
    workflow
}

fn whole_run(SaveWorkflow { output_schema, run, .. }: SaveWorkflow) -> CreateRun {
    CreateRun { output_schema: output_schema.or(run.output_schema), ..run }
}

impl Runs {
    /// It must be new, unless it `replaces` one. Runs that have started keep the old definition.
    pub async fn save_workflow(
        &self,
        caller: &Caller,
        definition: SaveWorkflow,
        replaces: bool,
        idempotency_key: IdempotencyKey,
    ) -> Result<Workflow> {
        let SaveWorkflow { name, description, input_schema, output_schema, run } = &definition;
        check_volume_name("name", name)?;
        description.iter().try_for_each(|text| limits::text("description", text, limits::DESCRIPTION_BYTES))?;
        if run.workflow.is_some() || (run.output_schema.is_some() && output_schema.is_some()) {
            return Err(Error::invalid("a workflow's `run` takes no `workflow`, and no second `output_schema`"));
        }
        if let Some(schema) = input_schema {
            self.check_schema(
                &caller.org.id,
                "input_schema",
                schema,
                run.input.clone().map(|input| ("`run.input`", input)),
            )
            .await?;
        }
        self.plan(caller, whole_run(definition.clone())).await?;
        let act = Act::by(caller, self.host.now());
        let vault = self.host.vault.clone();
        let workflow = Workflow { definition, owner: caller.name(), updated_at: act.at };
        let save = move |db: &Connection| {
            let org = &act.org;
            let name = &workflow.definition.name;
            let names: Vec<String> =
                rows(db, "SELECT name FROM workflows WHERE org = ?", [org.as_str()], |row| row.get(0))?;
            if !names.contains(name) {
                limits::at_most("the organization", names.len() + 1, limits::DEFINITIONS_PER_ORG, "workflows")?;
            } else if !replaces {
                return Err(Code::Conflict.with(format!("there is a workflow {name:?} already")).into());
            }
            Vault::destroy_key(db, &key_owner(org, name))?;
            let sealed = Json(vault.seal(db, &key_owner(org, name), &workflow)?);
            change(db, "REPLACE INTO workflows VALUES (?, ?, ?)", (org.as_str(), name, sealed))?;
            act.record(db, "workflow.saved", name, json!({}))?;
            idempotency_key.remember(db, shown(workflow))
        };
        Ok(self.host.ledger.write("workflow", save).await?)
    }

    pub async fn workflows(&self, caller: &Caller) -> Result<Vec<Workflow>> {
        let org = caller.org.id.clone();
        let vault = self.host.vault.clone();
        Ok(self.host.ledger.read(move |db| select(db, &vault, &org, None)).await?.into_iter().map(shown).collect())
    }

    async fn open_workflow(&self, org: &OrgId, name: String) -> Result<Workflow> {
        let org = org.clone();
        let vault = self.host.vault.clone();
        Ok(self.host.ledger.read(move |db| find(db, &vault, &org, &name)).await?)
    }

    pub async fn workflow(&self, caller: &Caller, name: String) -> Result<Workflow> {
        self.open_workflow(&caller.org.id, name).await.map(shown)
    }

    pub async fn delete_workflow(&self, caller: &Caller, name: String) -> Result<()> {
        let act = Act::by(caller, self.host.now());
        let vault = self.host.vault.clone();
        let delete = move |db: &Connection| {
            let which = [act.org.as_str(), &name];
            find(db, &vault, &act.org, &name)?;
            let users: Vec<String> =
                rows(db, "SELECT name FROM schedules WHERE org = ? AND workflow = ?", which, |row| row.get(0))?;
            if !users.is_empty() {
                return Err(Code::Conflict.with(format!("these schedules start it: {:.500}", users.join(", "))).into());
            }
            change(db, "DELETE FROM workflows WHERE org = ? AND name = ?", which)?;
            Vault::destroy_key(db, &key_owner(&act.org, &name))?;
            act.record(db, "workflow.deleted", &name, json!({}))
        };
        Ok(self.host.ledger.write_even_if_full("workflow_deleted", delete).await?)
    }

    /// Gives the whole run that a request stands for. A start can tighten its workflow's limits, and never loosen them.
    pub(crate) async fn apply_workflow(&self, caller: &Caller, request: CreateRun) -> Result<CreateRun> {
        let Some(name) = request.workflow.clone() else { return Ok(request) };
        let is_given = |value: &Value| !value.is_null() && *value != json!([]);
        let fields = json!(CreateRun { input: None, files: Vec::new(), ..request.clone() });
        if let Some((field, _)) = fields
            .as_object()
            .into_iter()
            .flatten()
            .find(|(field, value)| is_given(value) && !OPEN_FIELDS.contains(&field.as_str()))
        {
            return Err(Error::invalid(format!("`{field}` cannot be given with `workflow`, which sets it")));
        }
        let definition = self.open_workflow(&caller.org.id, name).await?.definition;
        let schema = definition.input_schema.clone();
        let mut run = whole_run(definition);
        if let Some((asked, most)) =
            request.max_cost_micros.zip(run.max_cost_micros).filter(|(asked, most)| asked > most)
        {
            return Err(Error::invalid(format!(
                "`max_cost_micros` is {}, and the workflow allows {}",
                asked.0, most.0
            )));
        }
        if (request.zero_data_retention, run.zero_data_retention) == (Some(false), Some(true)) {
            return Err(Error::invalid("the workflow has `zero_data_retention`, which a start cannot turn off"));
        }
        run.input = request.input.or(run.input);
        run.max_cost_micros = request.max_cost_micros.or(run.max_cost_micros);
        run.zero_data_retention = request.zero_data_retention.or(run.zero_data_retention);
        run.callback = request.callback.or(run.callback);
        run.files.extend(request.files);
        run.metadata.extend(request.metadata);
        if let Some(schema) = &schema {
            let input = run.input.clone().unwrap_or(json!({}));
            self.check_schema(&caller.org.id, "input_schema", schema, Some(("`input`", input))).await?;
        }
        Ok(run)
    }
}
