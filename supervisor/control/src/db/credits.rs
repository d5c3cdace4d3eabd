//! The fleet's credits, by double entry. Every change needs the organization's lock.

use jiff::Timestamp;
use mayfly_fleet::protocol::changes::{Leg, Transfer};
use mayfly_types::{Account, Credits, Error, Micros, OrgId, Posting, Result, wire_name};

use crate::db::connection::{Db, Row, change, figure, row, rows, signed, texts, the_row, time};

/// A budget that has been set aside.
pub struct Reservation {
    pub subject: String,
    pub org: OrgId,
    pub amount: i64,
}

impl Reservation {
    /// Gives the transaction that moves all of it from one account to another.
    fn moving(&self, from: Account, to: Account, at: Timestamp) -> Transfer {
        let legs = vec![Leg { account: from, amount: -self.amount }, Leg { account: to, amount: self.amount }];
        Transfer { org: self.org.clone(), at, subject: Some(self.subject.clone()), legs }
    }
}

fn read_reservation(row: &Row) -> Reservation {
    Reservation { subject: row.get("subject"), org: row.get::<_, String>("org").into(), amount: row.get("amount") }
}

fn amount_to(transfer: &Transfer, account: Account) -> i64 {
    transfer.legs.iter().filter(|leg| leg.account == account).map(|leg| leg.amount).sum()
}

async fn post(db: &impl Db, transfer: &Transfer) -> Result<()> {
    let org = transfer.org.as_str();
    let sql = "UPDATE orgs SET transactions = transactions + 1, balance = balance + $2, reserved = reserved + $3
               WHERE id = $1 RETURNING transactions";
    let to_balance = amount_to(transfer, Account::Balance);
    let to_reserved = amount_to(transfer, Account::Reserved);
    let number: i64 = the_row(db, sql, &[&org, &to_balance, &to_reserved]).await?.get(0);
    let at = transfer.at.as_millisecond();
    for Leg { account, amount } in &transfer.legs {
        let sql = "INSERT INTO postings VALUES ($1, $2, $3, $4, $5, $6)";
        change(db, sql, &[&org, &number, &wire_name(account), amount, &transfer.subject, &at]).await?;
    }
    Ok(())
}

pub async fn balance(db: &impl Db, org: &OrgId) -> Result<Credits> {
    let found = row(db, "SELECT balance, reserved FROM orgs WHERE id = $1", &[&org.as_str()]).await?;
    let read = |row| Credits {
        balance_micros: Micros(figure(&row, "balance")),
        reserved_micros: Micros(figure(&row, "reserved")),
    };
    Ok(found.map(read).unwrap_or_default())
}

async fn insert_reservation(db: &impl Db, host: &str, reservation: &Reservation, stage: &str) -> Result<()> {
    let Reservation { subject, org, amount } = reservation;
    let sql = "INSERT INTO reservations VALUES ($1, $2, $3, $4, $5)";
    change(db, sql, &[subject, &org.as_str(), &host, amount, &stage]).await.map(drop)
}

/// Sets a budget aside before its host has recorded it, or refuses if the balance does not cover it.
pub async fn reserve(
    db: &impl Db,
    host: &str,
    org: &OrgId,
    subject: &str,
    budget: Micros,
    at: Timestamp,
) -> Result<()> {
    mayfly_tenancy::credits::require_covered(balance(db, org).await?.balance_micros, budget)?;
    let reservation = Reservation { subject: subject.into(), org: org.clone(), amount: signed(budget.0) };
    insert_reservation(db, host, &reservation, "claimed").await?;
    post(db, &reservation.moving(Account::Balance, Account::Reserved, at)).await
}

/// Takes a transaction that a host has recorded: a grant, the reservation of a budget, or its settlement.
pub async fn apply(db: &impl Db, host: &str, transfer: &Transfer) -> Result<()> {
    let Some(subject) = &transfer.subject else { return post(db, transfer).await };
    let found = row(db, "SELECT stage FROM reservations WHERE subject = $1", &[subject]).await?;
    let stage = found.as_ref().map(|row| row.get::<_, &str>(0));
    let amount = amount_to(transfer, Account::Reserved);
    match stage {
        Some("abandoned") => Ok(()),
        Some(_) if amount > 0 => {
            change(db, "UPDATE reservations SET stage = 'recorded' WHERE subject = $1", &[subject]).await.map(drop)
        }
        Some(_) => {
            change(db, "DELETE FROM reservations WHERE subject = $1", &[subject]).await?;
            post(db, transfer).await
        }
        // The host reserved this before it joined.
        None if amount > 0 => {
            insert_reservation(
                db,
                host,
                &Reservation { subject: subject.clone(), org: transfer.org.clone(), amount },
                "recorded",
            )
            .await?;
            post(db, transfer).await
        }
        None => Err(Error::internal(format!("the budget of {subject} is settled, and was never reserved"))),
    }
}

/// Gives back the budgets of claims that have ended without their host having recorded them.
pub async fn refund_unrecorded(db: &impl Db, subjects: &[String], at: Timestamp) -> Result<()> {
    let sql = "DELETE FROM reservations WHERE subject = ANY($1) AND stage = 'claimed' RETURNING *";
    for reservation in rows(db, sql, &[&subjects]).await?.iter().map(read_reservation) {
        post(db, &reservation.moving(Account::Reserved, Account::Balance, at)).await?;
    }
    Ok(())
}

/// Lists the budgets of a host that have not been settled.
pub async fn open_on(db: &impl Db, host: &str) -> Result<Vec<Reservation>> {
    let found = rows(db, "SELECT * FROM reservations WHERE host = $1 AND stage != 'abandoned'", &[&host]).await?;
    Ok(found.iter().map(read_reservation).collect())
}

/// Lists the runs and sandboxes of a host whose whole budgets were charged when it was declared lost.
pub async fn abandoned_on(db: &impl Db, host: &str) -> Result<Vec<String>> {
    texts(db, "SELECT subject FROM reservations WHERE host = $1 AND stage = 'abandoned'", &[&host]).await
}

/// Settles a budget of a lost host as if all of it had gone to models.
pub async fn abandon(db: &impl Db, reservation: &Reservation, at: Timestamp) -> Result<()> {
    change(db, "UPDATE reservations SET stage = 'abandoned' WHERE subject = $1", &[&reservation.subject]).await?;
    post(db, &reservation.moving(Account::Reserved, Account::Model, at)).await
}

/// Gives the postings of `count` transactions that follow the one numbered `after`, oldest first.
pub async fn postings(db: &impl Db, org: &OrgId, after: u64, count: u64) -> Result<Vec<Posting>> {
    let sql = "SELECT * FROM postings WHERE org = $1 AND number > $2 AND number <= $3 ORDER BY number, amount";
    let found = rows(db, sql, &[&org.as_str(), &signed(after), &signed(after.saturating_add(count))]).await?;
    let read = |row: &Row| {
        Ok(Posting {
            transaction: figure(row, "number"),
            at: time(row.get("at")),
            run: row.get("subject"),
            account: serde_json::from_value(row.get::<_, &str>("account").into()).map_err(Error::internal)?,
            amount_micros: row.get("amount"),
        })
    };
    found.iter().map(read).collect()
}
