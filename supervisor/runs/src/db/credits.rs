//! The tables `accounts` and `postings`: prepaid credits, kept by double entry.
//!
//! Postings are only ever appended, and the database itself refuses a balance below zero.

use jiff::Timestamp;
use mayfly_ledger::{Connection, Json, Result, Time, change, rows};
use mayfly_types::{Account, Code, Credits, Micros, OrgId, Posting, limits, wire_name};

use crate::rules::budget::Budget;

/// Keeps every sum of an organization's postings within SQLite's integers.
const MAX_GRANTED: u64 = 1 << 62;

/// One transaction, which moves money out of one account and into others.
struct Transfer<'a> {
    run: Option<&'a str>,
    from: Account,
    to: &'a [(Account, Micros)],
}

fn post(db: &Connection, org: &OrgId, at: Timestamp, transfer: Transfer<'_>) -> Result<()> {
    let org = org.as_str();
    let next_number = "SELECT coalesce(max(number), 0) + 1 FROM postings WHERE org = ?";
    let number: i64 = db.query_row(next_number, [org], |row| row.get(0))?;
    let mut postings: Vec<_> = transfer.to.iter().map(|(account, amount)| (*account, amount.0 as i64)).collect();
    let total: i64 = postings.iter().map(|(_, amount)| amount).sum();
    postings.push((transfer.from, -total));
    for (account, amount) in postings {
        if amount == 0 {
            continue;
        }
        let account = wire_name(&account);
        let row = (org, number, &account, amount, transfer.run, Time(at));
        change(db, "INSERT INTO postings VALUES (?, ?, ?, ?, ?, ?)", row)?;
        change(db, "INSERT OR IGNORE INTO accounts VALUES (?, ?, 0)", (org, &account))?;
        change(db, "UPDATE accounts SET amount = amount + ? WHERE org = ? AND account = ?", (amount, org, &account))?;
    }
    Ok(())
}

fn amount_in(db: &Connection, org: &OrgId, account: Account) -> Result<Micros> {
    let sql = "SELECT abs(amount) FROM accounts WHERE org = ? AND account = ?";
    let mut found: Vec<i64> = rows(db, sql, (org.as_str(), wire_name(&account)), |row| row.get(0))?;
    Ok(Micros(found.pop().unwrap_or(0) as u64))
}

pub fn balance(db: &Connection, org: &OrgId) -> Result<Credits> {
    Ok(Credits {
        balance_micros: amount_in(db, org, Account::Balance)?,
        reserved_micros: amount_in(db, org, Account::Reserved)?,
    })
}

pub fn grant(db: &Connection, org: &OrgId, amount: Micros, at: Timestamp) -> Result<()> {
    limits::within("amount_micros", amount.0, 1..=*limits::MICROS.end())?;
    let granted = amount_in(db, org, Account::Granted)?;
    limits::within("all that has been granted", granted.0 + amount.0, 0..=MAX_GRANTED)?;
    post(db, org, at, Transfer { run: None, from: Account::Granted, to: &[(Account::Balance, amount)] })
}

/// Sets a run's whole budget aside, or refuses if the balance does not cover it.
pub fn reserve(db: &Connection, org: &OrgId, run: &str, budget: Micros, at: Timestamp) -> Result<()> {
    let balance = amount_in(db, org, Account::Balance)?;
    if balance < budget {
        let why = format!("`max_cost_micros` is {}, and the organization's credits are {}", budget.0, balance.0);
        return Err(Code::InsufficientCredits.with(format!("{why}: lower it, or have the operator add some")).into());
    }
    post(db, org, at, Transfer { run: Some(run), from: Account::Balance, to: &[(Account::Reserved, budget)] })
}

/// Pays an ended run's costs out of its reservation, and returns the rest to the balance.
pub fn settle(db: &Connection, org: &OrgId, run: &str, budget: &Budget, at: Timestamp) -> Result<()> {
    let cost = budget.cost();
    let to = [
        (Account::Model, cost.model_micros),
        (Account::Compute, cost.compute_micros),
        (Account::Tools, cost.tools_micros),
        (Account::Surcharge, cost.surcharge_micros),
        (Account::Balance, Micros(budget.max - budget.total().0)),
    ];
    post(db, org, at, Transfer { run: Some(run), from: Account::Reserved, to: &to })
}

/// Gives the postings of `count` of an organization's transactions that follow the one numbered `after`, oldest first.
pub fn postings(db: &Connection, org: &OrgId, after: u64, count: u64) -> Result<Vec<Posting>> {
    let sql = "SELECT number, at, run, json_quote(account), amount FROM postings
               WHERE org = ? AND number > ? AND number <= ? ORDER BY number, amount";
    let signed = |number: u64| i64::try_from(number).unwrap_or(i64::MAX);
    rows(db, sql, (org.as_str(), signed(after), signed(after.saturating_add(count))), |row| {
        let number: i64 = row.get(0)?;
        let Time(at) = row.get(1)?;
        let Json(account) = row.get(3)?;
        Ok(Posting { transaction: number as u64, at, run: row.get(2)?, account, amount_micros: row.get(4)? })
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use mayfly_ledger::Ledger;
    use mayfly_types::{Model, ModelApi};
    use proptest::prelude::*;

    use super::*;
    use crate::rules::budget::{Expense, PrepaidCall, price};

    #[derive(Debug, Clone)]
    enum Step {
        Grant(u64),
        Start(u64, u64),
        /// A call to the model, with its most input tokens.
        Call(u64),
        /// The percentages of the last call's worst case that the provider reports. Over 100 is a lie.
        Usage(u64, u64),
        /// The last call breaks off, and its usage never comes.
        Cut,
        Tool(u64),
        Compute(u64),
        End,
        Crash,
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            2 => (1..40_000u64).prop_map(Step::Grant),
            4 => (0..30_000u64, prop::sample::select(vec![0, 10, 33])).prop_map(|(max, percent)| Step::Start(max, percent)),
            6 => (1..3000u64).prop_map(Step::Call),
            4 => (0..150u64, 0..150u64).prop_map(|(input, output)| Step::Usage(input, output)),
            2 => Just(Step::Cut),
            2 => (0..5000u64).prop_map(Step::Tool),
            2 => (0..9000u64).prop_map(Step::Compute),
            1 => Just(Step::End),
            1 => Just(Step::Crash),
        ]
    }

    struct OpenRun {
        budget: Budget,
        /// Each call's most input and output, and its charge.
        calls: Vec<(u64, u64, u64)>,
        /// The least that the run can rightly be charged for its model.
        floor: u64,
    }

    fn check(db: &Connection, org: &OrgId, model: &Model, steps: Vec<(usize, Step)>) -> Result<()> {
        let at = Timestamp::UNIX_EPOCH;
        let mut open_runs = Vec::<OpenRun>::new();
        let mut granted = 0;
        let mut spent = 0;
        for (which, step) in steps.into_iter().chain([(0, Step::Crash)]) {
            let index = which % open_runs.len().max(1);
            let mut ended = Vec::new();
            match (step, open_runs.get_mut(index)) {
                (Step::Grant(more), _) => {
                    grant(db, org, Micros(more), at)?;
                    granted += more;
                }
                (Step::Start(max, percent), _) => {
                    let is_covered = balance(db, org)?.balance_micros.0 >= max;
                    assert_eq!(reserve(db, org, "run", Micros(max), at).is_ok(), is_covered);
                    open_runs.extend(is_covered.then(|| OpenRun {
                        budget: Budget::new(Micros(max), percent),
                        calls: Vec::new(),
                        floor: 0,
                    }));
                }
                (Step::Crash, _) => ended = std::mem::take(&mut open_runs),
                (_, None) => {}
                (Step::End, _) => ended.push(open_runs.remove(index)),
                (Step::Call(input), Some(run)) => {
                    if let Some(PrepaidCall { max_output_tokens: output, charged }) =
                        run.budget.charge_call(model, input, 4096, which as u64 * 100)
                    {
                        assert!((16..=4096).contains(&output) && charged == price(model, input, output));
                        run.calls.push((input, output, charged));
                        run.floor += charged;
                    }
                }
                (Step::Usage(input, output), Some(run)) => {
                    if let Some((most_input, most_output, charged)) = run.calls.pop() {
                        let cost = price(model, most_input * input / 100, most_output * output / 100);
                        run.budget.correct(Expense::Model, charged, cost);
                        run.floor -= charged.saturating_sub(cost);
                    }
                }
                (Step::Cut, Some(run)) => {
                    run.calls.pop();
                }
                (Step::Tool(cost), Some(run)) => {
                    assert_eq!(run.budget.left() >= cost, run.budget.charge(Expense::Tools, cost))
                }
                (Step::Compute(cost), Some(run)) => {
                    run.budget.set_compute(cost);
                }
            }
            for OpenRun { budget, floor, .. } in open_runs.iter().chain(&ended) {
                assert!(budget.total().0 <= budget.max && budget.cost().model_micros.0 >= *floor);
            }
            for run in ended {
                settle(db, org, "run", &run.budget, at)?;
                spent += run.budget.total().0;
            }
            let reserved = open_runs.iter().map(|run| run.budget.max).sum();
            assert_eq!(
                balance(db, org)?,
                Credits { balance_micros: Micros(granted - spent - reserved), reserved_micros: Micros(reserved) }
            );
        }
        let mut sums = BTreeMap::<u64, i64>::new();
        for posting in postings(db, org, 0, u64::MAX)? {
            *sums.entry(posting.transaction).or_default() += posting.amount_micros;
        }
        assert!(sums.values().all(|sum| *sum == 0));
        Ok(())
    }

    #[test]
    fn no_run_passes_its_budget_no_balance_is_negative_and_the_books_add_up() {
        let directory = tempfile::tempdir().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let ledger = Ledger::open(&directory.path().join("ledger.db")).unwrap();
        proptest!(|(steps in prop::collection::vec((0..8usize, step()), 0..80), prices in [0..4_000_000u64, 0..20_000_000u64])| {
            let [input_micros_per_mtok, output_micros_per_mtok] = prices.map(Micros);
            let model = Model {
                name: String::new(), api: ModelApi::Openai, model: String::new(), input_micros_per_mtok, output_micros_per_mtok,
                zero_retention: false, context_tokens: 0, max_output_tokens: 0, legacy_max_tokens: false,
                created_at: Timestamp::UNIX_EPOCH,
            };
            runtime.block_on(ledger.write("test", move |db| check(db, &OrgId::generate(), &model, steps))).unwrap();
        });
    }
}
