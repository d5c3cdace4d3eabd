//! The HTTP API, by its OpenAPI document: routes, parameters, fields, types, enum values and error codes.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use mayfly_qemu_tests::{program, succeeded};
use serde_json::Value;

use crate::interfaces::schema::{Comparison, Direction, items, members};
use crate::release::Release;

const FILE: &str = "openapi.json";

fn document(mayflyd: &Path) -> Value {
    serde_json::from_str(&succeeded(Command::new(mayflyd).arg("openapi"))).unwrap()
}

/// Wording is free to change, so it is not recorded. A field that is named `description` is an object, and stays.
fn remove_wording(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|name, member| !(member.is_string() && ["description", "summary"].contains(&name.as_str())));
            members.values_mut().for_each(remove_wording);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_wording),
        _ => {}
    }
}

pub fn record(release: &Release, programs: &Path) {
    let mut document = document(&programs.join("mayflyd"));
    remove_wording(&mut document);
    release.write_json(FILE, &document, 3);
}

/// A release's document beside today's, and the breaks that have been found so far.
struct Documents<'a> {
    released: &'a Value,
    today: &'a Value,
    breaks: BTreeSet<String>,
}

/// Names each way in which `today` would break a client of `released`.
fn breaks(released: &Value, today: &Value) -> Vec<String> {
    let mut documents = Documents { released, today, breaks: BTreeSet::new() };
    for (path, operations) in members(&released["paths"]) {
        for (method, operation) in members(operations) {
            let route = format!("{} {path}", method.to_uppercase());
            documents.compare_operation(&route, operation, &today["paths"][path][method]);
        }
    }

    // Generated clients name their types after the components.
    for (name, _) in members(&released["components"]["schemas"]) {
        if today["components"]["schemas"][name].is_null() {
            documents.breaks.insert(format!("the schema {name} is gone"));
        }
    }
    documents.breaks.into_iter().collect()
}

fn needs_key(document: &Value, operation: &Value) -> bool {
    let choices = items(operation.get("security").unwrap_or(&document["security"]));
    !choices.is_empty() && choices.iter().all(|choice| members(choice).next().is_some())
}

fn find_parameter<'a>(operation: &'a Value, wanted: &Value) -> Option<&'a Value> {
    items(&operation["parameters"]).iter().find(|other| other["name"] == wanted["name"] && other["in"] == wanted["in"])
}

impl Documents<'_> {
    fn compare_operation(&mut self, route: &str, old: &Value, new: &Value) {
        if new.is_null() {
            self.breaks.insert(format!("{route} is gone"));
            return;
        }

        // Generated clients name their methods after the operations.
        if old["operationId"] != new["operationId"] {
            self.breaks.insert(format!("{route} had the id {}, and has {}", old["operationId"], new["operationId"]));
        }
        if needs_key(self.today, new) && !needs_key(self.released, old) {
            self.breaks.insert(format!("{route} now needs a key"));
        }
        self.compare_parameters(route, old, new);

        if new["requestBody"]["required"] == true && old["requestBody"]["required"] != true {
            self.breaks.insert(format!("{route} now needs a body"));
        }
        self.compare_content(route, Direction::Request, &old["requestBody"], &new["requestBody"]);

        for (status, reply) in members(&old["responses"]) {
            let place = format!("{route} {status}");
            match new["responses"].get(status) {
                Some(counterpart) => self.compare_content(&place, Direction::Reply, reply, counterpart),
                None => {
                    self.breaks.insert(format!("{route} no longer answers {status}"));
                }
            }
        }
    }

    fn compare_parameters(&mut self, route: &str, old: &Value, new: &Value) {
        let place_of = |parameter: &Value| format!("{route} parameter {}", parameter["name"].as_str().unwrap());
        for parameter in items(&old["parameters"]) {
            let place = place_of(parameter);
            match find_parameter(new, parameter) {
                Some(other) => self.compare_schemas(&place, Direction::Request, &parameter["schema"], &other["schema"]),
                None => {
                    self.breaks.insert(format!("{place} is gone"));
                }
            }
        }

        for parameter in items(&new["parameters"]).iter().filter(|parameter| parameter["required"] == true) {
            if find_parameter(old, parameter).is_none_or(|before| before["required"] != true) {
                self.breaks.insert(format!("{} is now required", place_of(parameter)));
            }
        }
    }

    /// Compares two request bodies, or two replies, for each media type.
    fn compare_content(&mut self, place: &str, direction: Direction, old: &Value, new: &Value) {
        for (media_type, content) in members(&old["content"]) {
            match new["content"].get(media_type) {
                Some(other) => self.compare_schemas(place, direction, &content["schema"], &other["schema"]),
                None => {
                    self.breaks.insert(format!("{place} has lost its {direction} of {media_type}"));
                }
            }
        }
    }

    fn compare_schemas(&mut self, place: &str, direction: Direction, old: &Value, new: &Value) {
        self.breaks.extend(Comparison::new(self.released, self.today, direction).breaks(place, old, new));
    }
}

#[test]
fn the_api_keeps_all_that_was_released() {
    let today = document(&program("mayflyd"));
    for release in Release::all() {
        release.assert_unbroken("API", &breaks(&release.read_json(FILE), &today));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::breaks;

    const CREATE: &str = "/paths/~1boxes/post";
    const ORDER: &str = "/components/schemas/Order";
    const BOX: &str = "/components/schemas/Box";

    fn reference(name: &str) -> Value {
        json!({"$ref": format!("#/components/schemas/{name}")})
    }

    fn body(name: &str) -> Value {
        json!({"content": {"application/json": {"schema": reference(name)}}})
    }

    fn released() -> Value {
        json!({
            "security": [{"key": []}],
            "paths": {"/boxes": {"post": {
                "operationId": "create",
                "security": [{}],
                "parameters": [{"name": "org", "in": "query", "schema": {"type": "string"}}],
                "requestBody": body("Order"),
                "responses": {"201": body("Box"), "default": body("Code")},
            }}},
            "components": {"schemas": {
                "Order": {"type": "object", "required": ["name"], "properties": {
                    "name": {"type": "string"},
                    "cpu": {"type": ["integer", "null"], "minimum": 0},
                    "size": {"oneOf": [{"type": "null"}, reference("Size")]},
                }},
                "Box": {"allOf": [reference("Named"), {"type": "object", "properties": {
                    "labels": {"type": "object", "additionalProperties": {"type": "string"}},
                    "children": {"type": "array", "items": reference("Box")},
                }}]},
                "Named": {"type": "object", "required": ["id"], "properties": {"id": {"type": "string"}}},
                "Size": {"type": "string", "enum": ["small", "large"]},
                "Code": {"type": "string", "enum": ["not_found", "conflict"]},
            }},
        })
    }

    /// The breaks of a document in which the member at `parent` and `path` has this value. Null removes the member.
    fn breaks_with(parent: &str, path: &str, value: Value) -> Vec<String> {
        let pointer = format!("{parent}/{path}");
        let (holder, name) = pointer.rsplit_once('/').unwrap();
        let mut today = released();
        let members = today.pointer_mut(holder).unwrap().as_object_mut().unwrap();
        if value.is_null() {
            members.remove(name).unwrap();
        } else {
            members.insert(name.into(), value);
        }
        breaks(&released(), &today)
    }

    #[test]
    fn additions_and_relaxations_pass() {
        let parameters = json!([{"name": "org", "in": "query"}, {"name": "limit", "in": "query"}]);
        for (parent, path, value) in [
            ("/paths", "crates", json!({"get": {}})),
            (CREATE, "parameters", parameters),
            (CREATE, "responses/202", body("Box")),
            (ORDER, "properties/owner", json!({"type": "string"})),
            (ORDER, "properties/name/type", json!(["string", "null"])),
            (ORDER, "properties/cpu/minimum", Value::Null),
            (ORDER, "required", Value::Null),
            (BOX, "allOf/1/properties/owner", json!({"type": "string"})),
            (BOX, "allOf/1/required", json!(["labels"])),
            ("/components/schemas", "Code/enum", json!(["not_found", "conflict", "gone"])),
        ] {
            assert_eq!(breaks_with(parent, path, value), [""; 0], "{path}");
        }
    }

    #[test]
    fn a_changed_route_is_caught() {
        let required = json!([{"name": "org", "in": "query", "required": true}]);
        for (path, value, expected) in [
            ("operationId", json!("make"), "had the id \"create\", and has \"make\""),
            ("security", Value::Null, "now needs a key"),
            ("parameters", Value::Null, "parameter org is gone"),
            ("parameters", required, "parameter org is now required"),
            ("requestBody/required", json!(true), "now needs a body"),
            ("requestBody/content", Value::Null, "has lost its request of application/json"),
            ("responses/201", Value::Null, "no longer answers 201"),
        ] {
            assert_eq!(breaks_with(CREATE, path, value), [format!("POST /boxes {expected}")]);
        }
        assert_eq!(breaks_with("/paths/~1boxes", "post", Value::Null), ["POST /boxes is gone"]);
    }

    #[test]
    fn a_request_that_takes_less_is_caught() {
        for (path, value, expected) in [
            ("properties/cpu", Value::Null, "Order.cpu, in a request, is gone"),
            ("required", json!(["name", "cpu"]), "Order.cpu, in a request, is now required"),
            ("properties/name/type", json!("integer"), "Order.name, in a request, was string, and is integer"),
            ("properties/size", reference("Size"), "Order.size, in a request, was null or string, and is string"),
            ("properties/cpu/minimum", json!(1), "Order.cpu, in a request, has a stricter `minimum`"),
            ("properties/name/maxLength", json!(8), "Order.name, in a request, has a stricter `maxLength`"),
            ("properties/name/enum", json!(["a"]), "Order.name, in a request, has a stricter `enum`"),
            ("additionalProperties", json!(false), "Order, in a request, has a stricter `additionalProperties`"),
        ] {
            assert_eq!(breaks_with(ORDER, path, value), [expected]);
        }
    }

    #[test]
    fn a_reply_that_promises_less_is_caught() {
        let label_type = "Box/allOf/1/properties/labels/additionalProperties/type";
        for (path, value, expected) in [
            ("Named/properties/id", Value::Null, "Box.id, in a reply, is gone"),
            ("Named/required", Value::Null, "Box.id, in a reply, may now be absent"),
            (
                "Named/properties/id/type",
                json!(["string", "null"]),
                "Box.id, in a reply, was string, and is string or null",
            ),
            (label_type, json!("integer"), "Box.labels[], in a reply, was string, and is integer"),
        ] {
            assert_eq!(breaks_with("/components/schemas", path, value), [expected]);
        }
    }

    #[test]
    fn a_lost_enum_value_or_error_code_is_caught() {
        let size = breaks_with("/components/schemas", "Size/enum", json!(["small"]));
        assert_eq!(size, ["Size, in a request, has lost the value \"large\""]);
        let code = breaks_with("/components/schemas", "Code/enum", json!(["not_found"]));
        assert_eq!(code, ["Code, in a reply, has lost the value \"conflict\""]);
    }
}
