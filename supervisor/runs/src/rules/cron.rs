//! Cron patterns in a time zone. A fixed time that a change of the clocks skips or repeats comes once.

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use mayfly_types::{Error, PreviewSchedule, Result, limits};

const DEFAULT_PREVIEW_COUNT: u64 = 5;

pub struct Pattern {
    cron: Cron,
    zone: TimeZone,
}

impl Pattern {
    pub fn parse(cron: &str, timezone: Option<&str>) -> Result<Self> {
        let timezone = timezone.unwrap_or("UTC");
        limits::filled("cron", cron, limits::RESOURCE_NAME_BYTES)?;
        limits::filled("timezone", timezone, limits::NAME_BYTES)?;
        let parser = CronParser::builder()
            .seconds(Seconds::Optional)
            .year(Year::Disallowed)
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        let cron = parser.parse(cron).map_err(|error| Error::invalid(format!("`cron`: {error}")))?;
        match TimeZone::get(timezone) {
            Ok(zone) if !zone.is_unknown() => Ok(Self { cron, zone }),
            _ => Err(Error::invalid(format!("`timezone`: {timezone:?} is not a name such as Europe/Madrid"))),
        }
    }

    /// The first occurrence after `time`, or `None` if the pattern has no more.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        let whole_second = Timestamp::from_second(time.as_second()).ok()?;
        let local = whole_second.to_zoned_datetime(self.zone.clone());
        let next = self.cron.find_next_occurrence(&local, false).ok()?;
        Some(next.timestamp())
    }

    pub fn require_after(&self, time: Timestamp) -> Result<Timestamp> {
        self.after(time).ok_or_else(|| Error::invalid("`cron` names no time that will ever come"))
    }
}

/// The next times at which a schedule with this pattern would start a run.
pub fn preview(request: PreviewSchedule, now: Timestamp) -> Result<Vec<Timestamp>> {
    let pattern = Pattern::parse(&request.cron, request.timezone.as_deref())?;
    let count = request.count.unwrap_or(DEFAULT_PREVIEW_COUNT);
    limits::within("count", count, 1..=1000)?;
    let first = pattern.require_after(request.after.unwrap_or(now))?;
    let times = std::iter::successors(Some(first), |time| pattern.after(*time));
    Ok(times.take(count as usize).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn starts(cron: &str, zone: &str, after: &str, count: u64) -> Result<Vec<String>> {
        let request =
            PreviewSchedule { cron: cron.into(), timezone: Some(zone.into()), after: None, count: Some(count) };
        Ok(preview(request, after.parse().unwrap())?
            .iter()
            .map(|time| time.strftime("%m-%d %H:%M").to_string())
            .collect())
    }

    #[test]
    fn a_time_that_is_skipped_or_repeated_comes_once() {
        let madrid = |cron, after| starts(cron, "Europe/Madrid", after, 3).unwrap();
        assert_eq!(madrid("30 2 * * *", "2027-03-27T00:00Z"), ["03-27 01:30", "03-28 01:00", "03-29 00:30"]);
        assert_eq!(madrid("30 2 * * *", "2027-10-30T00:00Z"), ["10-30 00:30", "10-31 00:30", "11-01 01:30"]);
        assert_eq!(madrid("30 2,14 * * *", "2027-10-31T00:00Z"), ["10-31 00:30", "10-31 13:30", "11-01 01:30"]);
        assert_eq!(madrid("30 * * * *", "2027-10-31T00:00Z"), ["10-31 00:30", "10-31 01:30", "10-31 02:30"]);
        assert_eq!(madrid("30 2 * * *", "2027-10-31T01:10Z")[0], "11-01 01:30");
    }

    #[test]
    fn a_mistake_is_named() {
        for (cron, zone, cause) in
            [("61 * * * *", "UTC", "`cron`"), ("0 0 30 2 *", "UTC", "no time"), ("@daily", "Mars/Base", "`timezone`")]
        {
            assert!(starts(cron, zone, "2027-01-01T00:00Z", 1).unwrap_err().error.contains(cause), "{cron}");
        }
    }

    proptest! {
        #[test]
        fn a_daily_time_comes_once_on_each_day(
            zone in prop::sample::select(vec!["Europe/Madrid", "America/New_York", "Australia/Lord_Howe", "Asia/Kolkata"]),
            (hour, minute, day) in (0..23u8, 0..60u8, 0..365i64),
        ) {
            let pattern = Pattern::parse(&format!("{minute} {hour} * * *"), Some(zone)).unwrap();
            let first = pattern.after(Timestamp::from_second(1_800_000_000 + day * 86_400).unwrap());
            let times = std::iter::successors(first, |time| pattern.after(*time)).take(20);
            let days: Vec<_> = times.map(|time| time.to_zoned_datetime(pattern.zone.clone()).date()).collect();
            prop_assert!(days.len() == 20 && days.windows(2).all(|pair| pair[0].tomorrow().unwrap() == pair[1]), "{:?}", days);
        }
    }
}
