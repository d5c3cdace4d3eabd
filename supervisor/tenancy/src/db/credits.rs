//! The tables `accounts` and `postings`: prepaid credits, kept by double entry.
//!
//! Postings are only ever appended, and the database itself refuses a balance below zero.

use jiff::Timestamp;
use mayfly_ledger::{Connection, Json, Result, Time, change, rows};
use mayfly_types::{Account, Code, Credits, Micros, OrgId, Posting, limits, wire_name};

use crate::model::budget::Budget;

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

/// Sets the whole budget of a run or a sandbox aside, or refuses if the balance does not cover it.
pub fn reserve(db: &Connection, org: &OrgId, run: &str, budget: Micros, at: Timestamp) -> Result<()> {
    if db.prepare_cached("SELECT 1 FROM fleet_membership")?.exists([])? {
        // The fleet has the balance, and has set this budget aside already.
        let sql = "REPLACE INTO accounts VALUES (?, 'balance', ?)";
        change(db, sql, (org.as_str(), budget.0 as i64))?;
    }
    require_covered(amount_in(db, org, Account::Balance)?, budget)?;
    post(db, org, at, Transfer { run: Some(run), from: Account::Balance, to: &[(Account::Reserved, budget)] })
}

pub fn require_covered(balance: Micros, budget: Micros) -> Result<()> {
    if balance < budget {
        let why = format!("`max_cost_micros` is {}, and the organization's credits are {}", budget.0, balance.0);
        return Err(Code::InsufficientCredits.with(format!("{why}: lower it, or have the operator add some")).into());
    }
    Ok(())
}

/// Pays a budget's costs out of its reservation, and returns the rest to the balance.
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
