//! Prepaid credits, by double entry. Postings only ever gain, and the ledger itself refuses a balance below zero.

use jiff::Timestamp;
use mayfly_ledger::{Connection, Result, Time, change, rows};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{Account, AddCredits, Code, Cost, Credits, Error, Micros, OrgId, Posting, limits, wire_name};
use serde_json::json;

use crate::Runs;
use crate::budget::Budget;

/// Moves each of `amounts` out of `from`, as one transaction.
fn transfer(
    db: &Connection,
    org: &OrgId,
    run: Option<&str>,
    at: Timestamp,
    from: Account,
    amounts: &[(Account, u64)],
) -> Result<()> {
    let next = "SELECT coalesce(max(number), 0) + 1 FROM postings WHERE org = ?";
    let number: i64 = db.query_row(next, [org.as_str()], |row| row.get(0))?;
    let total: i64 = amounts.iter().map(|(_, amount)| *amount as i64).sum();
    let postings = amounts.iter().map(|(account, amount)| (*account, *amount as i64)).chain([(from, -total)]);
    postings.filter(|(_, amount)| *amount != 0).try_for_each(|(account, amount)| {
        let org = org.as_str();
        let account = wire_name(&account);
        change(db, "INSERT INTO postings VALUES (?, ?, ?, ?, ?, ?)", (org, number, &account, amount, run, Time(at)))?;
        change(db, "INSERT OR IGNORE INTO accounts VALUES (?, ?, 0)", (org, &account))?;
        change(db, "UPDATE accounts SET amount = amount + ? WHERE org = ? AND account = ?", (amount, org, &account))
            .map(drop)
    })
}

fn amount(db: &Connection, org: &OrgId, account: Account) -> Result<Micros> {
    let sql = "SELECT abs(amount) FROM accounts WHERE org = ? AND account = ?";
    Ok(
        Micros(
            rows(db, sql, (org.as_str(), wire_name(&account)), |row| row.get::<_, i64>(0))?.pop().unwrap_or(0) as u64
        ),
    )
}

pub fn of(db: &Connection, org: &OrgId) -> Result<Credits> {
    Ok(Credits {
        balance_micros: amount(db, org, Account::Balance)?,
        reserved_micros: amount(db, org, Account::Reserved)?,
    })
}

pub fn grant(db: &Connection, org: &OrgId, Micros(more): Micros, at: Timestamp) -> Result<()> {
    limits::within("amount_micros", more, 1..=*limits::MICROS.end())?;
    limits::within("all that has been granted", amount(db, org, Account::Granted)?.0 + more, 0..=1 << 62)?;
    transfer(db, org, None, at, Account::Granted, &[(Account::Balance, more)])
}

pub fn reserve(db: &Connection, org: &OrgId, run: &str, Micros(budget): Micros, at: Timestamp) -> Result<()> {
    let Micros(balance) = amount(db, org, Account::Balance)?;
    if balance < budget {
        let why = format!("`max_cost_micros` is {budget}, and the organization's credits are {balance}");
        return Err(Code::InsufficientCredits.with(format!("{why}: lower it, or have the operator add some")).into());
    }
    transfer(db, org, Some(run), at, Account::Balance, &[(Account::Reserved, budget)])
}

pub fn settle(db: &Connection, org: &OrgId, run: &str, budget: &Budget, at: Timestamp) -> Result<()> {
    let Cost { model_micros, compute_micros, tools_micros, surcharge_micros } = budget.cost();
    let amounts = [
        (Account::Model, model_micros.0),
        (Account::Compute, compute_micros.0),
        (Account::Tools, tools_micros.0),
        (Account::Surcharge, surcharge_micros.0),
        (Account::Balance, budget.max - budget.total().0),
    ];
    transfer(db, org, Some(run), at, Account::Reserved, &amounts)
}

pub fn postings(db: &Connection, org: &OrgId) -> Result<Vec<Posting>> {
    let sql = "SELECT number, at, run, json_quote(account), amount FROM postings WHERE org = ? ORDER BY number, amount";
    rows(db, sql, [org.as_str()], |row| {
        let (transaction, Time(at), mayfly_ledger::Json(account)) =
            (row.get::<_, i64>(0)? as u64, row.get(1)?, row.get(3)?);
        Ok(Posting { transaction, at, run: row.get(2)?, account, amount_micros: row.get(4)? })
    })
}

impl Runs {
    pub async fn add_credits(
        &self,
        caller: &Caller,
        request: AddCredits,
        idempotency_key: IdempotencyKey,
    ) -> Result<Credits, Error> {
        let org = self.tenancy.org_for(caller, request.org).await?.id;
        let act = Act::by(caller, self.host.now());
        let add = move |db: &Connection| {
            grant(db, &org, request.amount_micros, act.at)?;
            act.record_in(db, &org, "credits.added", org.as_str(), json!({"amount_micros": request.amount_micros}))?;
            idempotency_key.remember(db, of(db, &org)?)
        };
        Ok(self.host.ledger.write("credits", add).await?)
    }

    pub async fn credits(&self, caller: &Caller, org: Option<String>) -> Result<Credits, Error> {
        let org = self.tenancy.org_for(caller, org).await?.id;
        Ok(self.host.ledger.read(move |db| of(db, &org)).await?)
    }

    /// Oldest first.
    pub async fn postings(&self, caller: &Caller, org: Option<String>) -> Result<Vec<Posting>, Error> {
        let org = self.tenancy.org_for(caller, org).await?.id;
        Ok(self.host.ledger.read(move |db| postings(db, &org)).await?)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use mayfly_ledger::Ledger;
    use mayfly_types::{Model, ModelApi};
    use proptest::prelude::*;

    use super::*;
    use crate::budget::{Part, price};

    #[derive(Debug, Clone)]
    enum Step {
        Grant(u64),
        Start(u64, u64),
        /// The most input that it can have.
        Call(u64),
        /// The shares of its worst case that the provider reports. Over 100 is a lie.
        Usage(u64, u64),
        /// No usage ever comes.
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

    struct Going {
        budget: Budget,
        /// Each call's most input and output, and its charge.
        calls: Vec<(u64, u64, u64)>,
        /// The least that it can rightly be charged for its model.
        floor: u64,
    }

    fn check(db: &Connection, org: &OrgId, model: &Model, steps: Vec<(usize, Step)>) -> Result<()> {
        let at = Timestamp::UNIX_EPOCH;
        let mut going = Vec::<Going>::new();
        let mut granted = 0;
        let mut spent = 0;
        for (which, step) in steps.into_iter().chain([(0, Step::Crash)]) {
            let index = which % going.len().max(1);
            let mut ended = Vec::new();
            match (step, going.get_mut(index)) {
                (Step::Grant(more), _) => grant(db, org, Micros(more), at).map(|()| granted += more)?,
                (Step::Start(max, percent), _) => {
                    let is_covered = of(db, org)?.balance_micros.0 >= max;
                    assert_eq!(reserve(db, org, "run", Micros(max), at).is_ok(), is_covered);
                    going.extend(is_covered.then(|| Going {
                        budget: Budget::new(Micros(max), percent),
                        calls: Vec::new(),
                        floor: 0,
                    }));
                }
                (Step::Crash, _) => ended = std::mem::take(&mut going),
                (_, None) => {}
                (Step::End, _) => ended.push(going.remove(index)),
                (Step::Call(input), Some(run)) => {
                    if let Some((output, charged)) = run.budget.charge_call(model, input, 4096, which as u64 * 100) {
                        assert!((16..=4096).contains(&output) && charged == price(model, input, output));
                        run.calls.push((input, output, charged));
                        run.floor += charged;
                    }
                }
                (Step::Usage(input, output), Some(run)) => {
                    if let Some((most_input, most_output, charged)) = run.calls.pop() {
                        let cost = price(model, most_input * input / 100, most_output * output / 100);
                        run.budget.correct(Part::Model, charged, cost);
                        run.floor -= charged.saturating_sub(cost);
                    }
                }
                (Step::Cut, Some(run)) => drop(run.calls.pop()),
                (Step::Tool(cost), Some(run)) => {
                    assert_eq!(run.budget.left() >= cost, run.budget.charge(Part::Tools, cost))
                }
                (Step::Compute(cost), Some(run)) => drop(run.budget.set_compute(cost)),
            }
            for Going { budget, floor, .. } in going.iter().chain(&ended) {
                assert!(budget.total().0 <= budget.max && budget.cost().model_micros.0 >= *floor);
            }
            for run in ended {
                settle(db, org, "run", &run.budget, at)?;
                spent += run.budget.total().0;
            }
            let reserved = going.iter().map(|run| run.budget.max).sum();
            assert_eq!(
                of(db, org)?,
                Credits { balance_micros: Micros(granted - spent - reserved), reserved_micros: Micros(reserved) }
            );
        }
        let mut sums = BTreeMap::<u64, i64>::new();
        postings(db, org)?
            .iter()
            .for_each(|posting| *sums.entry(posting.transaction).or_default() += posting.amount_micros);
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
