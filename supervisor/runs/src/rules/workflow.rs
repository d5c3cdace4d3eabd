//! How a request that starts a workflow combines with its definition. The request can tighten the workflow's limits,
//! and never loosen them.

use mayfly_types::{CreateRun, Error, Result, SaveWorkflow};
use serde_json::{Value, json};

/// The fields that a request may give when it starts a workflow.
const OVERRIDABLE_FIELDS: [&str; 7] =
    ["workflow", "input", "files", "callback", "metadata", "zero_data_retention", "max_cost_micros"];

/// The run that a workflow defines.
pub fn defined_run(definition: SaveWorkflow) -> CreateRun {
    let SaveWorkflow { output_schema, run, .. } = definition;
    CreateRun { output_schema: output_schema.or(run.output_schema), ..run }
}

/// Refuses a request that gives a field which only the workflow may set.
pub fn check_overrides(request: &CreateRun) -> Result<()> {
    let is_given = |value: &Value| !value.is_null() && *value != json!([]);
    let fields = json!(CreateRun { input: None, files: Vec::new(), ..request.clone() });
    for (field, value) in fields.as_object().into_iter().flatten() {
        if is_given(value) && !OVERRIDABLE_FIELDS.contains(&field.as_str()) {
            return Err(Error::invalid(format!("`{field}` cannot be given with `workflow`, which sets it")));
        }
    }
    Ok(())
}

/// The workflow's run, with the request's overrides applied.
pub fn merge(definition: SaveWorkflow, request: CreateRun) -> Result<CreateRun> {
    let mut run = defined_run(definition);
    if let Some(asked) = request.max_cost_micros
        && let Some(allowed) = run.max_cost_micros
        && asked > allowed
    {
        let message = format!("`max_cost_micros` is {}, and the workflow allows {}", asked.0, allowed.0);
        return Err(Error::invalid(message));
    }
    if request.zero_data_retention == Some(false) && run.zero_data_retention == Some(true) {
        return Err(Error::invalid("the workflow has `zero_data_retention`, which a start cannot turn off"));
    }
    run.input = request.input.or(run.input);
    run.max_cost_micros = request.max_cost_micros.or(run.max_cost_micros);
    run.zero_data_retention = request.zero_data_retention.or(run.zero_data_retention);
    run.callback = request.callback.or(run.callback);
    run.files.extend(request.files);
    run.metadata.extend(request.metadata);
    Ok(run)
}

#[cfg(test)]
mod tests {
    use mayfly_types::Micros;

    use super::*;

    fn start(overrides: Value) -> Result<CreateRun> {
        let run = json!({"prompt": "Sum it.", "max_cost_micros": 100, "zero_data_retention": true});
        let definition = serde_json::from_value(json!({"name": "sum", "run": run})).unwrap();
        let request = serde_json::from_value(overrides).unwrap();
        check_overrides(&request)?;
        merge(definition, request)
    }

    #[test]
    fn a_start_can_tighten_its_workflow_and_not_loosen_it() {
        let run = start(json!({"workflow": "sum", "max_cost_micros": 50, "input": [1]})).unwrap();
        assert_eq!(run.max_cost_micros, Some(Micros(50)));
        assert_eq!(run.prompt.as_deref(), Some("Sum it."));
        assert_eq!(run.input, Some(json!([1])));
        for looser in [json!({"max_cost_micros": 101}), json!({"zero_data_retention": false}), json!({"shell": true})] {
            assert!(start(looser.clone()).is_err(), "{looser}");
        }
    }
}
