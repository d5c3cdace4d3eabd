//! Which versions of a template a request means.

use std::cmp::Reverse;

use mayfly_types::DEFAULT_TAG;

use crate::model::blueprint::Blueprint;
use crate::model::item::Item;

/// The fewest digits of a digest that can name a version of a template.
const MIN_DIGEST_DIGITS: usize = 12;

/// Gives the `NAME` of `NAME`, `NAME:TAG` or `NAME@DIGEST`.
pub fn name_in(named: &str) -> &str {
    let before_separator = named.split_once('@').or(named.split_once(':'));
    before_separator.map_or(named, |(name, _)| name)
}

pub fn by_name_and_newest_first(mut items: Vec<Item>) -> Vec<Item> {
    let order = |built: &Blueprint| (built.name.clone(), built.is_only_tagged, Reverse(built.built_at));
    items.sort_by_key(|item| item.blueprint.as_ref().map(order));
    items
}

/// Leaves those of one template's versions that `named` stands for, the current one first.
pub fn meant_by(named: &str, versions: Vec<Item>) -> Vec<Item> {
    let mut versions = by_name_and_newest_first(versions);
    if let Some((name, digest)) = named.split_once('@') {
        let digits = digest.trim_start_matches("sha256:");
        let prefix = format!("{name}@sha256:{digits}");
        versions.retain(|item| digits.len() >= MIN_DIGEST_DIGITS && item.name.starts_with(&prefix));
    } else if let Some((_, tag)) = named.split_once(':') {
        versions.retain(|item| item.built().is_ok_and(|built| tag == DEFAULT_TAG || built.tags.contains_key(tag)));
        versions.truncate(1);
    }
    versions
}
