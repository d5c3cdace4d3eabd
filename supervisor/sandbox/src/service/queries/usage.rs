//! Sums usage by sandbox, key, organization or metadata.

use jiff::Timestamp;
use mayfly_ledger::Ledger;
use mayfly_types::{Error, OrgId, Result, UsageFilter, UsageRow, limits};

use crate::db::usage::{self, Grouping, UsageQuery};

/// Gives the usage of each group, dearest first. Without an organization, it covers them all.
///
/// The report waits its turn among those of `reader`.
pub async fn sum(ledger: &Ledger, reader: &OrgId, org: Option<OrgId>, filter: UsageFilter) -> Result<Vec<UsageRow>> {
    let query = UsageQuery {
        org,
        grouping: parse_grouping(filter.group_by.as_deref().unwrap_or("sandbox"))?,
        since: filter.since.unwrap_or(Timestamp::MIN),
        until: filter.until.unwrap_or(Timestamp::MAX),
        limit: limits::USAGE_ROWS + 1,
    };

    let groups = ledger.report(reader, move |db| usage::sum(db, &query)).await?;
    if groups.len() > limits::USAGE_ROWS {
        let why = format!("there are over {} groups: ask for a shorter time, or group by less", limits::USAGE_ROWS);
        return Err(Error::invalid(why));
    }
    Ok(groups)
}

fn parse_grouping(text: &str) -> Result<Grouping> {
    limits::text("group_by", text, 2 * limits::NAME_BYTES)?;
    if let Some(key) = text.strip_prefix("metadata.") {
        return Ok(Grouping::Label(key.into()));
    }
    match text {
        "sandbox" => Ok(Grouping::Subject),
        "key" => Ok(Grouping::Key),
        "org" => Ok(Grouping::Org),
        _ => Err(Error::invalid(format!("`group_by` is {text:?}; it must be sandbox, key, org or metadata.KEY"))),
    }
}

#[cfg(test)]
mod tests {
    use mayfly_types::Code;

    use super::*;

    #[test]
    fn a_grouping_is_a_known_word_or_a_key_of_the_metadata() {
        assert!(matches!(parse_grouping("sandbox"), Ok(Grouping::Subject)));
        assert!(matches!(parse_grouping("metadata.team"), Ok(Grouping::Label(key)) if key == "team"));
        assert_eq!(parse_grouping("team").err().unwrap().code, Code::InvalidRequest);
    }
}

/// What the ledger says that a sandbox has cost, and when it was confirmed gone.
#[derive(Debug, Clone, Copy, Default)]
pub struct SandboxAccount {
    pub cost: mayfly_types::Micros,
    pub destroyed_at: Option<jiff::Timestamp>,
}
