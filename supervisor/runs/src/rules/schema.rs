//! Checks JSON Schemas, and values against them. No schema can refer to a file or a URL.

use mayfly_types::{Error, Result, limits};
use serde_json::Value;

/// A check takes stack for each level of the instance, and for each object of the schema that references lead through.
const MAX_OBJECTS: usize = 4000;
const MAX_DEPTH: usize = 48;
/// The stack that [`check`] needs at those limits. It is only address space until it is used.
pub const STACK_BYTES: usize = 1 << 30;

/// A value to check against a schema.
pub struct Instance {
    /// What error messages call it.
    pub name: &'static str,
    pub value: Value,
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    let items = value.as_array().into_iter().flatten();
    let members = value.as_object().into_iter().flat_map(|object| object.values());
    items.chain(members)
}

fn count_objects(value: &Value) -> usize {
    usize::from(value.is_object()) + children(value).map(count_objects).sum::<usize>()
}

fn depth(value: &Value) -> usize {
    children(value).map(|child| depth(child) + 1).max().unwrap_or(0)
}

/// Checks the schema in the request's `field`, and then the instance. An error names a place, and never repeats a value.
pub fn check(field: &str, schema: &Value, instance: Option<Instance>) -> Result<()> {
    limits::at_most(field, schema.to_string().len(), limits::PROMPT_BYTES, "bytes")?;
    limits::at_most(field, count_objects(schema), MAX_OBJECTS, "objects")?;
    let built = jsonschema::options().should_validate_formats(true).build(schema);
    let validator =
        built.map_err(|error| Error::invalid(format!("`{field}` is not a JSON Schema: {:.300}", error.to_string())))?;
    let Some(Instance { name, value }) = instance else { return Ok(()) };
    limits::at_most(name.trim_matches('`'), depth(&value), MAX_DEPTH, "levels")?;
    validator.validate(&value).map_err(|error| {
        let path = error.instance_path().to_string();
        let place = if path.is_empty() { String::new() } else { format!(" at {path:.200}") };
        Error::invalid(format!("{name} does not match `{field}`{place}: {:.300}", error.masked().to_string()))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mismatch_is_placed_and_nothing_outside_is_fetched() {
        let schema = json!({"properties": {"total": {"type": "number"}}});
        let error = check("schema", &schema, Some(Instance { name: "the output", value: json!({"total": "private"}) }))
            .unwrap_err()
            .error;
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
            let work = move || check("schema", &schema, Some(Instance { name: "it", value: deep })).unwrap_err().error;
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn(work).unwrap().join().unwrap()
        };
        assert!(chain(MAX_OBJECTS - 4).contains("does not match") && chain(MAX_OBJECTS).contains("objects"));
    }
}
