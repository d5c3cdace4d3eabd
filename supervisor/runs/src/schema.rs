//! JSON Schemas. None can refer to a file or a URL.

use std::time::Duration;

use mayfly_types::{Error, OrgId, Result, limits};
use serde_json::Value;

use crate::Runs;

const TIMEOUT: Duration = Duration::from_secs(10);

/// A check takes stack for each level of the instance, and for each part of the schema that references lead through.
const MAX_PARTS: usize = 4000;
const MAX_DEPTH: usize = 48;
/// It is only address space until it is used.
const STACK_BYTES: usize = 1 << 30;

/// How many objects it has, and how deep it goes.
fn measure(value: &Value) -> (usize, usize) {
    let inside =
        value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(|keys| keys.values()));
    inside
        .map(measure)
        .fold((value.is_object().into(), 0), |(parts, depth), (more, below)| (parts + more, depth.max(below + 1)))
}

/// An error names a place, and never repeats a value.
fn check(field: &str, schema: &Value, instance: Option<(&str, Value)>) -> Result<()> {
    limits::at_most(field, schema.to_string().len(), limits::PROMPT_BYTES, "bytes")?;
    limits::at_most(field, measure(schema).0, MAX_PARTS, "objects")?;
    let validator = jsonschema::options().should_validate_formats(true).build(schema);
    let validator = validator
        .map_err(|error| Error::invalid(format!("`{field}` is not a JSON Schema: {:.300}", error.to_string())))?;
    let Some((what, instance)) = instance else { return Ok(()) };
    limits::at_most(what.trim_matches('`'), measure(&instance).1, MAX_DEPTH, "levels")?;
    validator.validate(&instance).map_err(|error| {
        let place = Some(error.instance_path().to_string()).filter(|path| !path.is_empty());
        let place = place.map(|path| format!(" at {path:.200}")).unwrap_or_default();
        Error::invalid(format!("{what} does not match `{field}`{place}: {:.300}", error.masked().to_string()))
    })
}

impl Runs {
    /// Checks a schema, and with it an instance and its name. A schema can be made to take for ever, so an organization
    /// has one thread for this, and holds up nobody else.
    pub(crate) async fn check_schema(
        &self,
        org: &OrgId,
        field: &'static str,
        schema: &Value,
        instance: Option<(&'static str, Value)>,
    ) -> Result<()> {
        let work = async {
            let turn = self.turns.lock(org.as_str()).await;
            let schema = schema.clone();
            let (reply, verdict) = tokio::sync::oneshot::channel();
            let work = move || mayfly_util::answer_if_awaited(reply, (check(field, &schema, instance), turn).0);
            std::thread::Builder::new()
                .name("schema".into())
                .stack_size(STACK_BYTES)
                .spawn(work)
                .map_err(Error::internal)?;
            verdict.await.map_err(Error::internal)?
        };
        let late = |_| {
            Error::invalid(format!(
                "`{field}`, or another of the organization's schemas, takes over {TIMEOUT:?} to apply"
            ))
        };
        tokio::time::timeout(TIMEOUT, work).await.map_err(late)?
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mismatch_is_placed_and_nothing_outside_is_fetched() {
        let schema = json!({"properties": {"total": {"type": "number"}}});
        let error = check("schema", &schema, Some(("the output", json!({"total": "private"})))).unwrap_err().error;
        assert!(error.contains("at /total") && !error.contains("private"), "{error}");
        for schema in [json!({"$ref": "file:///schema.json"}), json!({"$ref": "http://a.test/"}), json!({"type": 1})] {
            assert!(check("schema", &schema, None).is_err(), "{schema}");
        }
    }

    #[test]
    fn the_longest_chain_of_references_fits_in_the_stack() {
        let chain = |length: usize| {
            let link =
                |number: usize| (number.to_string(), json!({"$ref": format!("#/$defs/{}", number + 1), "minItems": 0}));
            let last = (length.to_string(), json!({"type": "array", "items": {"$ref": "#"}}));
            let schema = json!({"$ref": "#/$defs/0", "$defs": (0..length).map(link).chain([last]).collect::<Value>()});
            let deep = (0..MAX_DEPTH).fold(json!(1), |inside, _| json!([inside]));
            let work = move || check("schema", &schema, Some(("it", deep))).unwrap_err().error;
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn(work).unwrap().join().unwrap()
        };
        assert!(chain(MAX_PARTS - 4).contains("does not match") && chain(MAX_PARTS).contains("objects"));
    }
}
