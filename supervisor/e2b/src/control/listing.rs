//! Lists of sandboxes, a page at a time, and their metrics.

use axum::http::{HeaderValue, StatusCode};
use jiff::Timestamp;
use mayfly_interfaces::Sample;
use mayfly_types::{Error, Result, SandboxFilter, Status, limits};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::control::auth::Who;
use crate::control::{view, volume_helper};
use crate::wire::reply::{self, Query, Reply};
use crate::wire::values;

const DEFAULT_PAGE: u64 = 100;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Filter {
    metadata: String,
    /// Each may be several, with commas.
    state: Vec<String>,
    order: Option<Order>,
    started_after: Option<Timestamp>,
    template: Option<String>,
    next_token: Option<String>,
    limit: Option<u64>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    Asc,
    Desc,
}

/// A query within the query, whose names and values were percent-encoded once more.
fn metadata(filter: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    url::form_urlencoded::parse(filter.as_bytes()).map(|(name, value)| (decode(&name), decode(&value))).collect()
}

/// Sorts as the time does, and holds even once its item has gone.
pub fn cursor(at: Timestamp, id: &str) -> String {
    format!("{:020}-{id}", at.as_nanosecond())
}

pub struct Page {
    pub token: Option<String>,
    pub limit: Option<u64>,
    pub is_descending: bool,
}

impl Page {
    /// Leaves only the page's items, in order, and gives the token of the next.
    pub fn cut<T>(&self, items: &mut Vec<T>, cursor: impl Fn(&T) -> String) -> Result<Option<String>> {
        let size = limits::page(self.limit.or(Some(DEFAULT_PAGE)))?;
        items.sort_by_cached_key(&cursor);
        if self.is_descending {
            items.reverse();
        }
        if let Some(token) = self.token.as_ref().filter(|token| !token.is_empty()) {
            items.retain(|item| if self.is_descending { cursor(item) < *token } else { cursor(item) > *token });
        }
        let next = (items.len() > size).then(|| cursor(&items[size - 1]));
        items.truncate(size);
        Ok(next)
    }
}

pub fn page(items: Vec<Value>, next: Option<String>) -> Reply {
    let mut response = reply::json(StatusCode::OK, items.into())?;
    if let Some(next) = next {
        response.headers_mut().insert("x-next-token", HeaderValue::try_from(next).map_err(Error::internal)?);
    }
    Ok(response)
}

pub async fn sandboxes(who: Who, Query(filter): Query<Filter>) -> Reply {
    let states: Vec<_> = filter.state.iter().flat_map(|states| states.split(',')).collect();
    if let Some(state) = states.iter().find(|state| !["running", "paused"].contains(state)) {
        return Err(Error::invalid(format!("`state` is running or paused, not {state:.64}")).into());
    }
    let wanted = metadata(&filter.metadata);
    let mut all = who.core.host.sandboxes.list(&who.caller, SandboxFilter::default()).await?;
    limits::at_most("metadata", wanted.len(), limits::METADATA_ENTRIES, "filters")?;
    all.retain(|sandbox| {
        sandbox.status != Status::Draining
            && !volume_helper::is_helper(sandbox)
            && (states.is_empty() || states.contains(&view::state(sandbox)))
            && wanted.iter().all(|(name, value)| sandbox.metadata.get(name) == Some(value))
            && filter.started_after.is_none_or(|at| sandbox.created_at >= at)
            && filter.template.as_ref().is_none_or(|template| *template == sandbox.template)
    });
    let wanted =
        Page { token: filter.next_token, limit: filter.limit, is_descending: filter.order != Some(Order::Asc) };
    let next = wanted.cut(&mut all, |one| cursor(one.created_at, one.id.as_str()))?;
    let mut items = Vec::new();
    for sandbox in &all {
        items.push(who.listed(sandbox).await?);
    }
    page(items, next)
}

/// The first version of the list, which has no pages.
pub async fn running(who: Who, Query(filter): Query<Filter>) -> Reply {
    sandboxes(who, Query(Filter { state: vec!["running".into()], limit: Some(*limits::PAGE.end()), ..filter })).await
}

/// A period, in Unix seconds.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Span {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn metrics(who: Who, Query(Span { start, end }): Query<Span>) -> Reply {
    let sandboxes = &who.core.host.sandboxes;
    let id = who.sandbox();
    let shape = sandboxes.get(&who.caller, &id).await?.shape;
    let span = start.unwrap_or(0)..=end.unwrap_or(i64::MAX);
    let describe = |Sample { busy_cpus, guest, .. }: Sample| {
        json!({
            "timestamp": values::time(guest.read_at), "timestampUnix": guest.read_at.as_second(),
            "cpuCount": shape.cpu, "cpuUsedPct": (100.0 * busy_cpus / shape.cpu as f64).min(100.0),
            "memUsed": guest.memory_used_bytes, "memCache": guest.memory_cached_bytes, "memTotal": shape.memory_mb.bytes(),
            "diskUsed": guest.disk_used_bytes, "diskTotal": shape.disk_mb.bytes(),
        })
    };
    let samples = who.core.host.reports.samples(&who.caller, &id).await?.into_iter();
    reply::json(
        StatusCode::OK,
        samples.filter(|sample| span.contains(&sample.guest.read_at.as_second())).map(describe).collect(),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_filter_is_decoded_twice() {
        assert_eq!(
            metadata("a%2520b=100%2525%252B%253D&c="),
            [("a b".into(), "100%+=".into()), ("c".into(), "".into())]
        );
    }

    proptest! {
        #[test]
        fn pages_give_each_item_once_though_earlier_ones_go(
            times in prop::collection::vec(0..2_000_000_000i64, 0..20), size in 1..5u64, is_descending: bool,
        ) {
            let cursor = |(index, time): &(usize, i64)| cursor(Timestamp::from_second(*time).unwrap(), &index.to_string());
            let mut all = Vec::from_iter(times.iter().copied().enumerate());
            let mut seen = Vec::new();
            let mut token = None;
            loop {
                let mut items = all.clone();
                token = Page { token, limit: Some(size), is_descending }.cut(&mut items, cursor).unwrap();
                all.retain(|item| Some(item) != items.last());
                seen.extend(items.iter().map(|(_, time)| if is_descending { -time } else { *time }));
                if token.is_none() {
                    break;
                }
            }
            prop_assert!(seen.is_sorted() && seen.len() == times.len());
        }
    }
}
