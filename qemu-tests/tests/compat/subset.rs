//! Compares two JSON values, and allows the second to have gained.

use serde_json::Value;

/// Names each part of `expected` that `found` lacks or has changed. Objects may have more members, and lists more items.
pub fn losses(expected: &Value, found: &Value) -> Vec<String> {
    losses_at("", expected, found)
}

fn losses_at(place: &str, expected: &Value, found: &Value) -> Vec<String> {
    match (expected, found) {
        (Value::Object(expected), Value::Object(found)) => {
            let mut losses = Vec::new();
            for (name, member) in expected {
                let place = if place.is_empty() { name.clone() } else { format!("{place}.{name}") };
                match found.get(name) {
                    Some(counterpart) => losses.extend(losses_at(&place, member, counterpart)),
                    None => losses.push(format!("{place} is gone")),
                }
            }
            losses
        }
        (Value::Array(expected), Value::Array(found)) => list_losses(place, expected, found),
        _ if expected == found => Vec::new(),
        _ => vec![format!("{place} was {expected}, and is {found}")],
    }
}

/// Each expected item needs a counterpart of its own, in any position.
fn list_losses(place: &str, expected: &[Value], found: &[Value]) -> Vec<String> {
    let mut unclaimed: Vec<&Value> = found.iter().collect();
    let mut losses = Vec::new();
    for (index, item) in expected.iter().enumerate() {
        let place = format!("{place}[{index}]");
        let candidates = unclaimed.iter().map(|candidate| losses_at(&place, item, candidate));
        match candidates.enumerate().min_by_key(|(_, differences)| differences.len()) {
            Some((position, differences)) if differences.is_empty() => {
                unclaimed.remove(position);
            }
            Some((_, differences)) if item.is_object() => losses.extend(differences),
            _ => losses.push(format!("{place}, {item}, is gone")),
        }
    }
    losses
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::losses;

    #[test]
    fn more_members_and_more_items_are_no_loss() {
        let expected = json!({"list": [{"id": 1}, {"id": 2}], "name": null});
        let found = json!({"list": [{"id": 3}, {"id": 2, "more": true}, {"id": 1}], "name": null, "more": 1});
        assert!(losses(&expected, &found).is_empty());
    }

    #[test]
    fn a_removed_or_changed_member_is_named() {
        let expected = json!({"pool": {"size": 4, "total": 16}});
        let found = json!({"pool": {"size": "4"}});
        assert_eq!(losses(&expected, &found), ["pool.size was 4, and is \"4\"", "pool.total is gone"]);
    }

    #[test]
    fn one_item_does_not_stand_for_two() {
        let losses = losses(&json!({"names": ["a", "a", "b"]}), &json!({"names": ["a", "b"]}));
        assert_eq!(losses, ["names[1], \"a\", is gone"]);
    }

    #[test]
    fn a_changed_item_is_compared_with_the_nearest() {
        let expected = json!([{"id": 1, "size": 5}]);
        let found = json!([{"id": 2, "size": 7}, {"id": 1, "size": 6}]);
        assert_eq!(losses(&expected, &found), ["[0].size was 5, and is 6"]);
    }
}
