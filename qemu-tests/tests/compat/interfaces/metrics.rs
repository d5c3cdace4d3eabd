//! The Prometheus metrics: their names, types and labels.

use std::collections::{BTreeMap, BTreeSet};

use mayfly_qemu_tests::{Api, Rig};
use serde::Serialize;
use serde_json::{Value, json};

use crate::release::Release;
use crate::subset::losses;

const FILE: &str = "metrics.json";
/// The values of these labels are not promised: the bounds of buckets, and the steps that a create happens to take.
const FREE_LABELS: [&str; 2] = ["le", "phase"];

#[derive(Serialize)]
struct Metric {
    r#type: String,
    /// The values that each label was seen to have.
    labels: BTreeMap<String, BTreeSet<String>>,
}

/// Reads the OpenMetrics text format, in which each metric's samples follow its `# TYPE` line.
fn parse(text: &str) -> Value {
    let mut metrics = BTreeMap::new();
    for block in text.split("# TYPE ").skip(1) {
        let mut lines = block.lines();
        let (name, kind) = lines.next().unwrap().split_once(' ').unwrap();
        let mut metric = Metric { r#type: kind.into(), labels: BTreeMap::new() };
        for (label, value) in lines.filter(|line| !line.starts_with('#')).flat_map(labels_of) {
            let values = metric.labels.entry(label.into()).or_default();
            if !FREE_LABELS.contains(&label) {
                values.insert(value.trim_matches('"').into());
            }
        }
        metrics.insert(name, metric);
    }
    json!(metrics)
}

fn labels_of(sample: &str) -> impl Iterator<Item = (&str, &str)> {
    let labels = sample.split(['{', '}']).nth(1).unwrap_or_default();
    labels.split(',').filter_map(|label| label.split_once('='))
}

/// A metric shows its labels only once it has a sample, so this first does what gives each one.
fn scrape(api: &Api) -> Value {
    api.create(json!({})).destroy();
    api.get("/v1/audit").expect(200);
    parse(&api.get("/metrics").text)
}

/// The supervisor behind `api` must have done nothing else yet.
pub fn record(release: &Release, api: &Api) {
    release.write_json(FILE, &scrape(api), 1);
}

#[test]
fn every_released_metric_keeps_its_type_and_labels() {
    let rig = Rig::start(&[]);
    let today = scrape(&rig.api());
    for release in Release::all() {
        release.assert_unbroken("metrics", &losses(&release.read_json(FILE), &today));
    }
}

#[cfg(test)]
mod tests {
    use super::{losses, parse};

    const RELEASED: &str = "\
# HELP creates Creates.
# TYPE creates counter
creates_total{result=\"ok\"} 1
# TYPE seconds histogram
seconds_bucket{le=\"0.5\"} 1
# EOF
";

    fn losses_with(from: &str, to: &str) -> Vec<String> {
        losses(&parse(RELEASED), &parse(&RELEASED.replace(from, to)))
    }

    #[test]
    fn new_metrics_labels_and_buckets_pass() {
        assert!(losses_with("# EOF", "# TYPE spares gauge\nspares 0").is_empty());
        assert!(losses_with("{result", "{host=\"a\",result").is_empty());
        assert!(losses_with("0.5", "0.25").is_empty());
    }

    #[test]
    fn a_changed_name_type_or_label_is_caught() {
        assert_eq!(losses_with("creates", "starts"), ["creates is gone"]);
        assert_eq!(losses_with("counter", "gauge"), ["creates.type was \"counter\", and is \"gauge\""]);
        assert_eq!(losses_with("result", "outcome"), ["creates.labels.result is gone"]);
        assert_eq!(losses_with("ok", "fine"), ["creates.labels.result[0], \"ok\", is gone"]);
    }
}
