//! What stock clients can do through the listener, and what a client without the password cannot.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use mayfly_qemu_tests::{Database, Postgres, Rig, URL, assert_contains, given, succeeded, until, write_files};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::support::cli::{mayfly, outcome};
use crate::support::peers::script;
use crate::support::secrets::is_on_disk;

const ADDRESS: &str = "127.0.0.1:7878";
const SLEEPERS: &str = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";

fn assert_a_query_can_be_cancelled(postgres: &Postgres, url: &str) {
    let sleeper = postgres.psql(url, "SELECT pg_sleep(3000)").stderr(Stdio::piped()).spawn().unwrap();
    until("the query runs", || postgres.sql(url, SLEEPERS) == "1");
    kill(Pid::from_raw(sleeper.id() as i32), Signal::SIGINT).unwrap();
    let said = sleeper.wait_with_output().unwrap().stderr;
    assert_contains(&String::from_utf8_lossy(&said), "canceling statement due to user request");
}

/// Begins a login, and never sends the password.
fn half_login(user: &str) -> TcpStream {
    let body = format!("\0\x03\0\0user\0{user}\0\0");
    let mut stream = TcpStream::connect(ADDRESS).unwrap();
    stream.write_all(&[&(body.len() as u32 + 4).to_be_bytes(), body.as_bytes()].concat()).unwrap();
    stream
}

fn assert_strangers_do_not_keep_it_awake(postgres: &Postgres, database: &Database) {
    let wrong = database.url.replace(database.created["password"].as_str().unwrap(), "guessed");
    let mut silent: Vec<_> = (0..200).map(|_| half_login(&database.id)).collect();
    database.api.send("PATCH", &database.path(""), json!({"idle_seconds": 1})).expect(200);
    until("it hibernates", || {
        assert_contains(&postgres.try_sql(&wrong, "SELECT 1").unwrap_err(), "password authentication failed");
        database.get()["status"] == "hibernated"
    });
    let unknown = wrong.replace(&database.id, "nobody");
    assert_contains(&postgres.try_sql(&unknown, "SELECT 1").unwrap_err(), "password authentication failed");

    let mut said = Vec::new();
    silent.pop().unwrap().read_to_end(&mut said).unwrap();
    assert_contains(&String::from_utf8_lossy(&said), "has not logged in");
    assert_eq!(database.get()["status"], "hibernated");
}

#[test]
fn psql_and_pg_dump_work_and_only_the_password_wakes_a_database() {
    let Some(postgres) = Postgres::find() else { return };
    let rig = Rig::start(&[]);
    let seed = "\u{feff}CREATE EXTENSION vector;\r\nCREATE EXTENSION pg_trgm;\r\n\
        CREATE TABLE items (name text, place vector(2));\r\nINSERT INTO items VALUES ('é', '[1,2]'), ('B', '[9,9]');\r\n";
    write_files(&rig.scratch, &[("seed.sql", seed), ("broken.sql", "SELECT 1;\nSELECT nonsense;")]);
    let url = mayfly(&rig, &["db", "create", "shop", "--seed", "seed.sql"]);
    let shop = rig.api().database(rig.api().get("/v1/databases/shop").expect(200));
    assert_eq!(shop.url, url);
    assert!(!is_on_disk(&rig, shop.created["password"].as_str().unwrap()));

    let nearest = "SELECT name FROM items ORDER BY place <-> '[0,0]' LIMIT 1";
    for options in ["", "?sslmode=require", "?sslmode=disable", "?max_protocol_version=latest"] {
        assert_eq!(postgres.sql(&format!("{url}{options}"), nearest), "é", "{options}");
    }
    assert_a_query_can_be_cancelled(&postgres, &url);

    let dump = rig.scratch.join("shop.dump");
    succeeded(postgres.command("pg_dump").args([&url, "--format=custom", "--file"]).arg(&dump));
    let copy = mayfly(&rig, &["db", "create", "copy", "--seed", "shop.dump"]);
    assert_eq!(postgres.sql(&copy, nearest), "é");
    assert_contains(&outcome(&mut rig.cli(&["db", "seed", "copy", "broken.sql"])).2, ":2: ERROR:  column \"nonsense\"");
    mayfly(&rig, &["db", "rm", "copy"]);

    assert_strangers_do_not_keep_it_awake(&postgres, &shop);
    rig.assert_no_machines();
    assert_eq!(postgres.sql(&url, nearest), "é");
    mayfly(&rig, &["db", "set", "shop", "--always-on"]);

    let session = postgres.psql(&url, "SELECT pg_sleep(3000)").stderr(Stdio::null()).spawn().unwrap();
    until("the query runs", || postgres.sql(&url, SLEEPERS) == "1");
    let new_url = mayfly(&rig, &["db", "reset-password", "shop"]);
    assert!(!session.wait_with_output().unwrap().status.success());
    assert_contains(&postgres.try_sql(&url, "SELECT 1").unwrap_err(), "password authentication failed");
    assert_eq!(postgres.sql(&new_url, nearest), "é");

    shop.delete();
    assert_eq!(fs::read_dir(rig.data.join("volumes")).unwrap().count(), 0);
    rig.assert_no_machines();
    rig.assert_clean();
}

#[test]
#[ignore = "it starts a database for each client: run `./dev postgres-tests`"]
fn the_pandastack_client_and_drivers_for_python_and_node_work() {
    let rig = Rig::start(&[]);
    let Some(mut python) = script(&rig, "databases/pandastack_and_drivers") else { return };
    succeeded(python.env("PANDASTACK_API", URL).env("PANDASTACK_API_KEY", rig.api().key));
    rig.assert_no_machines();

    let Some(node_tools) = given("MAYFLY_TEST_NODE") else { return };
    let database = rig.api().create_database(json!({}));
    let program = "const pool = new (require('pg').Pool)({connectionString: process.argv[1]});
        pool.query('SELECT $1::int + 1 AS sum', [41]).then(({rows}) => console.log(`${rows[0].sum}`)).finally(() => pool.end())";
    let mut node = Command::new("node");
    node.env("NODE_PATH", node_tools.parent().unwrap()).args(["--eval", program, &database.url]);
    assert_eq!(succeeded(&mut node), "42\n");
}

#[test]
#[ignore = "it starts a database: run `./dev postgres-tests`"]
fn with_a_certificate_a_session_needs_tls_and_a_second_port_serves_only_databases() {
    let Some(postgres) = Postgres::find() else { return };
    let mut rig = Rig::seeded(&["--database-listen", "127.0.0.1:5432"]);
    let [authority, chain, key] = rig.make_certificates();
    rig.flags.extend(["--tls-cert".into(), chain, "--tls-key".into(), key]);
    rig.authority = Some(fs::read(&authority).unwrap());
    rig.serve();

    let Database { url, id, .. } = rig.api().create_database(json!({}));
    assert!(url.ends_with("@127.0.0.1:5432/main?sslmode=require"), "{url}");
    let verified = url.replace("=require", &format!("=verify-full&sslrootcert={authority}"));
    assert_eq!(postgres.sql(&verified, "SELECT session_user"), id);
    assert_eq!(postgres.sql(&verified.replace(":5432", ":7878"), "SELECT session_user"), id);
    assert_contains(&postgres.try_sql(&url.replace("=require", "=disable"), "SELECT 1").unwrap_err(), "needs TLS");
    assert_a_query_can_be_cancelled(&postgres, &verified);

    let mut stream = TcpStream::connect("127.0.0.1:5432").unwrap();
    stream.write_all(b"GET ").unwrap();
    let mut said = Vec::new();
    stream.read_to_end(&mut said).unwrap();
    assert_contains(&String::from_utf8_lossy(&said), "the limit is 65536");

    let many = |clients: &str| {
        outcome(
            postgres
                .command("pgbench")
                .args([&url, "-n", "-f", "/dev/stdin", "-t", "1", "-c", clients])
                .stdin(fs::File::open(rig.scratch.join("one.sql")).unwrap()),
        )
    };
    write_files(&rig.scratch, &[("one.sql", "SELECT 1;")]);
    assert_eq!(many("100").0, 0);
    until("they have gone", || rig.api().get(&format!("/v1/databases/{id}")).expect(200)["connections"] == 0);
    assert_contains(&many("101").2, "has 100 connections already");
}

#[test]
#[ignore = "it starts a database for each seed: run `./dev postgres-tests`"]
fn a_seed_may_be_any_kind_of_dump_and_one_that_fails_leaves_no_database() {
    let Some(postgres) = Postgres::find() else { return };
    let rig = Rig::start(&[]);
    let source = rig.api().create_database(json!({}));
    postgres.sql(&source.url, "CREATE TABLE numbers AS SELECT generate_series(1, 20000) AS number");
    for format in ["plain", "tar"] {
        succeeded(
            postgres.command("pg_dump").args([&source.url, "--format", format, "--file"]).arg(rig.scratch.join(format)),
        );
    }
    rig.sh(&format!(
        "cd {:?}; gzip --keep plain; head -c 9000 plain.gz >short.gz; iconv -t UTF-16 plain >wide",
        rig.scratch
    ));

    for file in ["plain", "plain.gz", "tar"] {
        let url = mayfly(&rig, &["db", "create", "copy", "--seed", file]);
        assert_eq!(postgres.sql(&url, "SELECT count(*) FROM numbers"), "20000", "{file}");
        mayfly(&rig, &["db", "rm", "copy"]);
    }
    for (file, cause) in [("short.gz", "unexpected end of file"), ("wide", "UTF"), ("absent", "cannot read absent")] {
        let (code, _, said) = outcome(&mut rig.cli(&["db", "create", "copy", "--seed", file]));
        assert_eq!(code, 1, "{file}");
        assert_contains(&said, cause);
        assert_eq!(rig.api().list("/v1/databases").len(), 1);
    }
}
