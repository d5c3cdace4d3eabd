//! Sums usage by group and by period.

use jiff::Timestamp;
use mayfly_ledger::{Connection, Ledger};
use mayfly_tenancy::Caller;
use mayfly_types::{Error, OrgId, Result, UsageFilter, UsagePeriod, UsageReport, UsageReportFilter, UsageRow, limits};
use mayfly_util::Clock;

use crate::db::usage_sums::{self, Grouping, Selection};

/// Gives the usage of each group, dearest first. Without an organization, it covers them all.
///
/// The report waits its turn among those of the caller's organization.
pub async fn sum(ledger: &Ledger, caller: &Caller, org: Option<OrgId>, filter: UsageFilter) -> Result<Vec<UsageRow>> {
    let grouping = parse_grouping(filter.group_by.as_deref())?;
    let selection = Selection {
        org,
        owner: owner_for(caller, filter.owner)?,
        since: filter.since.unwrap_or(Timestamp::MIN),
        until: filter.until.unwrap_or(Timestamp::MAX),
    };
    Ok(ledger.report(&caller.org.id, move |db| groups(db, &selection, &grouping)).await?)
}

/// Gives the usage of each period and of each group, from one view of the ledger.
pub async fn report(
    ledger: &Ledger,
    clock: Clock,
    caller: &Caller,
    org: Option<OrgId>,
    filter: UsageReportFilter,
) -> Result<UsageReport> {
    let grouping = parse_grouping(filter.group_by.as_deref())?;
    let starts = filter.start;
    let since = check_starts(&starts)?;
    let whole = Selection { org, owner: owner_for(caller, filter.owner)?, since, until: Timestamp::MAX };

    let read = move |db: &Connection| {
        let as_of = clock();
        let groups = groups(db, &whole, &grouping)?;
        let mut periods = Vec::new();
        for (index, &start) in starts.iter().enumerate() {
            let until = starts.get(index + 1).copied().unwrap_or(Timestamp::MAX);
            let usage = usage_sums::total(db, &Selection { since: start, until, ..whole.clone() })?;
            periods.push(UsagePeriod { start, usage });
        }
        Ok(UsageReport { as_of, periods, groups })
    };
    Ok(ledger.report(&caller.org.id, read).await?)
}

/// Checks the starts of a report's periods, and gives the first.
pub fn check_starts(starts: &[Timestamp]) -> Result<Timestamp> {
    limits::at_most("`start`", starts.len(), limits::USAGE_PERIODS, "times")?;
    if !starts.is_sorted_by(|earlier, later| earlier < later) {
        return Err(Error::invalid("each `start` must be later than the one before it"));
    }
    starts.first().copied().ok_or_else(|| Error::invalid("give `start` at least once"))
}

/// Gives the one owner whose usage is summed, if there is one. A developer gets only their own.
pub fn owner_for(caller: &Caller, asked: Option<String>) -> Result<Option<String>> {
    limits::owner(asked.as_deref())?;
    if let Some(owner) = &asked {
        caller.require_owner(owner, "that usage")?;
    }
    Ok(caller.only_owner().or(asked))
}

fn groups(db: &Connection, selection: &Selection, grouping: &Grouping) -> mayfly_ledger::Result<Vec<UsageRow>> {
    let groups = usage_sums::by_group(db, selection, grouping, limits::USAGE_ROWS + 1)?;
    check_group_count(&groups)?;
    Ok(groups)
}

pub fn check_group_count(groups: &[UsageRow]) -> Result<()> {
    if groups.len() > limits::USAGE_ROWS {
        let why = format!("there are over {} groups: ask for a shorter time, or group by less", limits::USAGE_ROWS);
        return Err(Error::invalid(why));
    }
    Ok(())
}

pub fn parse_grouping(text: Option<&str>) -> Result<Grouping> {
    let text = text.unwrap_or("sandbox");
    limits::text("group_by", text, 2 * limits::NAME_BYTES)?;
    if let Some(key) = text.strip_prefix("metadata.") {
        return Ok(Grouping::Label(key.into()));
    }
    match text {
        "sandbox" => Ok(Grouping::Subject),
        "owner" => Ok(Grouping::Owner),
        "name" => Ok(Grouping::Name),
        "kind" => Ok(Grouping::Kind),
        "key" => Ok(Grouping::Key),
        "org" => Ok(Grouping::Org),
        _ => {
            let choices = "sandbox, owner, name, kind, key, org or metadata.KEY";
            Err(Error::invalid(format!("`group_by` is {text:?}; it must be {choices}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use mayfly_types::Code;

    use super::*;

    #[test]
    fn a_grouping_is_a_known_word_or_a_key_of_the_metadata() {
        assert!(matches!(parse_grouping(Some("sandbox")), Ok(Grouping::Subject)));
        assert!(matches!(parse_grouping(Some("metadata.team")), Ok(Grouping::Label(key)) if key == "team"));
        assert_eq!(parse_grouping(Some("team")).err().unwrap().code, Code::InvalidRequest);
    }
}

/// What the ledger says that a sandbox has cost, and when it was confirmed gone.
#[derive(Debug, Clone, Copy, Default)]
pub struct SandboxAccount {
    pub cost: mayfly_types::Micros,
    pub destroyed_at: Option<jiff::Timestamp>,
}
