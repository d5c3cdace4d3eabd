//! PostgreSQL's own clients, and a workload whose acknowledged commits can be checked afterwards.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::client::api::Api;
use crate::skip::given;
use crate::support::process::succeeded;
use crate::support::wait::{eventually, until};

/// pgbench's own transaction, with a row that says which of the client's transactions this was.
const WORKLOAD: &str = r"\set aid random(1, 100000 * :scale)
\set tid random(1, 10 * :scale)
\set delta random(-5000, 5000)
\set number :number + 1
BEGIN;
UPDATE pgbench_accounts SET abalance = abalance + :delta WHERE aid = :aid;
UPDATE pgbench_tellers SET tbalance = tbalance + :delta WHERE tid = :tid;
UPDATE pgbench_branches SET bbalance = bbalance + :delta WHERE bid = 1;
INSERT INTO commits VALUES (:round, :client_id, :number, :delta);
END;
";
const BALANCES: &str = "SELECT count(DISTINCT total) FROM (SELECT sum(abalance) AS total FROM pgbench_accounts
    UNION ALL SELECT sum(tbalance) FROM pgbench_tellers UNION ALL SELECT sum(bbalance) FROM pgbench_branches
    UNION ALL SELECT coalesce(sum(delta), 0) FROM commits) AS totals";

/// The directory that has `psql`, `pgbench` and the like.
#[derive(Clone)]
pub struct Postgres(pub PathBuf);

/// A database, and the client of the API that has made it.
#[derive(Clone)]
pub struct Database {
    pub api: Api,
    pub id: String,
    pub url: String,
    /// The reply to its create.
    pub created: Value,
}

/// A `pgbench` that runs until its connections break.
pub struct Load {
    pgbench: Child,
    log: PathBuf,
    round: usize,
}

/// How many commits each client of one round has had acknowledged.
pub struct Acknowledged {
    round: usize,
    by_client: BTreeMap<u64, u64>,
}

impl Api {
    #[track_caller]
    pub fn create_database(&self, request: Value) -> Database {
        self.database(self.post("/v1/databases", request).expect(201))
    }

    /// Wraps a reply that has a database's credentials.
    pub fn database(&self, created: Value) -> Database {
        let text = |field: &str| created[field].as_str().unwrap().to_owned();
        Database { api: self.clone(), id: text("id"), url: text("connection_url"), created }
    }
}

impl Database {
    pub fn path(&self, rest: &str) -> String {
        format!("/v1/databases/{}{rest}", self.id)
    }

    #[track_caller]
    pub fn get(&self) -> Value {
        self.api.get(&self.path("")).expect(200)
    }

    #[track_caller]
    pub fn await_status(&self, status: &str) {
        eventually("the database has the status", || {
            Some(self.get()).filter(|now| now["status"] != status).map_or(Ok(()), Err)
        });
    }

    #[track_caller]
    pub fn branch(&self) -> Self {
        self.api.database(self.api.post(&self.path("/clone"), Value::Null).expect(201))
    }

    /// Deletes the database, and gives its receipt.
    #[track_caller]
    pub fn delete(&self) -> Value {
        self.api.delete(&self.path("")).expect(200)
    }
}

impl Postgres {
    /// Gives the programs, or `None` after saying that the test is skipped.
    pub fn find() -> Option<Self> {
        given("MAYFLY_TEST_POSTGRES_PROGRAMS").map(Self)
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.0.join(program));
        command.env_clear().stdin(Stdio::null());
        command
    }

    pub fn psql(&self, url: &str, sql: &str) -> Command {
        let mut psql = self.command("psql");
        psql.args([url, "--no-psqlrc", "--no-align", "--tuples-only", "--quiet", "--command", sql]);
        psql
    }

    /// Gives the rows of the last statement, or the error.
    pub fn try_sql(&self, url: &str, sql: &str) -> Result<String, String> {
        let output = self.psql(url, sql).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    #[track_caller]
    pub fn sql(&self, url: &str, sql: &str) -> String {
        self.try_sql(url, sql).unwrap()
    }

    /// Makes pgbench's tables, of about 15 MiB for each unit of `scale`.
    pub fn prepare_load(&self, url: &str, scale: u64) {
        succeeded(self.command("pgbench").args([
            "--initialize",
            "--init-steps=dtGvp",
            &format!("--scale={scale}"),
            url,
        ]));
        self.sql(
            url,
            "CREATE TABLE commits (round int, client int, number int, delta int, UNIQUE (round, client, number))",
        );
    }

    /// Starts four clients, and returns once they have committed something.
    pub fn start_load(&self, url: &str, directory: &Path, round: usize) -> Load {
        let script = directory.join("workload.sql");
        fs::write(&script, WORKLOAD).unwrap();
        let prefix = directory.join(format!("round-{round}"));
        let mut command = self.command("pgbench");
        command.args([url, "--no-vacuum", "--client=4", "--time=3600", "--define=number=0", "--log"]);
        command.arg(format!("--define=round={round}")).arg("--log-prefix").arg(&prefix).arg("--file").arg(script);
        let pgbench = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();

        let has_begun = format!("SELECT count(*) >= 20 FROM commits WHERE round = {round}");
        until("the load has committed", || self.sql(url, &has_begun) == "t");
        Load { log: prefix.with_extension(pgbench.id().to_string()), pgbench, round }
    }

    /// Waits for a database to answer, and checks that it has every acknowledged commit.
    #[track_caller]
    pub fn assert_has(&self, url: &str, Acknowledged { round, by_client }: &Acknowledged) {
        eventually("the database answers", || self.try_sql(url, "SELECT 1"));
        let each = by_client.iter().map(|(client, count)| format!("client = {client} AND number <= {count}"));
        let condition = each.collect::<Vec<_>>().join(" OR ");
        let found = self.sql(url, &format!("SELECT count(*) FROM commits WHERE round = {round} AND ({condition})"));
        assert_eq!(found, by_client.values().sum::<u64>().to_string(), "round {round} has lost commits");
    }

    /// Checks that the workload's balances agree, and that `pg_amcheck` finds nothing.
    #[track_caller]
    pub fn assert_consistent(&self, url: &str) {
        assert_eq!(self.sql(url, BALANCES), "1");
        let report = succeeded(self.command("pg_amcheck").args([url, "--install-missing", "--heapallindexed"]));
        assert_eq!(report, "");
    }
}

impl Load {
    /// Waits until the connections have broken, and reads what pgbench had logged as done.
    pub fn end(mut self) -> Acknowledged {
        until("pgbench has ended", || self.pgbench.try_wait().unwrap().is_some());
        let mut by_client = BTreeMap::new();
        for line in fs::read_to_string(&self.log).unwrap().lines() {
            let client: u64 = line.split(' ').next().unwrap().parse().unwrap();
            *by_client.entry(client).or_default() += 1;
        }
        Acknowledged { round: self.round, by_client }
    }
}

impl Acknowledged {
    pub fn count(&self) -> u64 {
        self.by_client.values().sum()
    }
}
