//! What one key can use up, and what ends with it.

use std::io::{Read, Write};
use std::net::TcpStream;

use mayfly_qemu_tests::{
    Api, Events, Forge, Internet, Provider, Rig, Server, TIMEOUT, assert_contains, in_parallel, until,
};
use serde_json::{Value, json};

use crate::support::guests::serving;
use crate::support::json::column;

const PUBLIC_KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";

/// Sends the head of a request, and gives the connection. `headers` are whole lines.
fn begin(line: &str, headers: &str) -> TcpStream {
    let mut connection = TcpStream::connect("127.0.0.1:7878").unwrap();
    connection.set_read_timeout(Some(TIMEOUT)).unwrap();
    write!(connection, "{line} HTTP/1.1\r\n{headers}\r\n").unwrap();
    connection
}

fn bearer(api: &Api) -> String {
    format!("Host: localhost\r\nAuthorization: Bearer {}\r\n", api.key)
}

fn status_of(connection: &mut TcpStream) -> u16 {
    let mut start = [0; 12];
    connection.read_exact(&mut start).unwrap();
    str::from_utf8(&start[9..]).unwrap().parse().unwrap()
}

/// Reads until the supervisor closes the connection. This fails if it stays open.
#[track_caller]
fn await_close(mut connection: TcpStream) {
    let began = std::time::Instant::now();
    while connection.read(&mut [0; 4096]).unwrap() > 0 {
        assert!(began.elapsed() < TIMEOUT, "it is still open");
    }
}

#[test]
fn all_that_a_key_has_open_ends_when_it_is_revoked_or_expires() {
    let rig = Rig::start(&["--preview-suffix", "mayfly.test"]);
    let api = rig.api();
    let sandbox = serving(&rig);
    let open_all = |holder: &Api| {
        let key = bearer(holder);
        let upgrade = format!("{key}Connection: upgrade\r\nUpgrade: mayfly-tunnel\r\n");
        let link = holder.post(&sandbox.path("/previews/link"), json!({"port": 3000})).expect(200);
        let (_, pass) = link["url"].as_str().unwrap().split_once("mayfly_pass=").unwrap();
        let socket = format!(
            "Host: 3000-{}.mayfly.test\r\nCookie: mayfly-preview={pass}\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\
             Sec-WebSocket-Key: a2V5\r\n",
            sandbox.id
        );
        let mut all = [
            begin(&format!("GET {}", sandbox.path("/tunnel?port=3000")), &upgrade),
            begin("GET /socket", &socket),
            begin(&format!("GET {}", sandbox.path("/logs?follow=true")), &key),
        ];
        assert_eq!(all.each_mut().map(status_of), [101, 101, 200]);
        all
    };
    let new_key = |request| api.post("/v1/keys", request).expect(201);
    let holder_of = |key: &Value| rig.api_with(key["key"].as_str().unwrap());

    let [mut untouched, ..] = open_all(&api);
    let revoked = new_key(json!({"role": "admin"}));
    let holder = holder_of(&revoked);
    let child = holder.post("/v1/keys", json!({})).expect(201);
    let open = open_all(&holder);
    let upgrade = format!("{}Connection: upgrade\r\nUpgrade: mayfly-tunnel\r\n", bearer(&holder));
    holder.post(&sandbox.path("/ssh"), json!({"public_key": PUBLIC_KEY})).expect(200);
    let mut ssh = begin(&format!("GET {}", sandbox.path("/ssh")), &upgrade);
    assert_eq!(status_of(&mut ssh), 101);
    let brief = holder_of(&new_key(json!({"expires_in_seconds": 3})));
    let mut brief_log = begin(&format!("GET {}", sandbox.path("/logs?follow=true")), &bearer(&brief));
    assert_eq!(status_of(&mut brief_log), 200);

    // A key that revokes itself still gets the answer.
    holder.delete(&format!("/v1/keys/{}", revoked["id"].as_str().unwrap())).expect(200);
    open.into_iter().chain([ssh, brief_log]).for_each(await_close);
    holder_of(&child).get("/v1/me").expect(200);
    untouched.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    assert_contains(&std::io::read_to_string(untouched).unwrap(), "<title>");
}

#[test]
fn clients_that_hoard_connections_lock_out_neither_another_organization_nor_the_operator() {
    let mut rig = Rig::seeded(&[]);
    let supervisor = rig.supervisor_command();
    let mut limited = std::process::Command::new("prlimit");
    limited.arg("--nofile=400").arg(supervisor.get_program()).args(supervisor.get_args());
    assert!(rig.try_serve_by(limited));
    let operator = rig.api();
    let other = rig.new_org("other");
    let hoarder = rig.api_with(operator.post("/v1/keys", json!({})).expect(201)["key"].as_str().unwrap());

    let follow = || {
        let mut connection = begin("GET /v1/events?follow=true", &bearer(&hoarder));
        (status_of(&mut connection) == 200).then_some(connection)
    };
    let followers: Vec<_> = std::iter::from_fn(follow).take(400).collect();
    assert_eq!(followers.len(), 100);
    hoarder.get("/v1/me").refused(429, "too_many_calls", "share");
    let mut leaked: Vec<_> = (0..400).map(|_| TcpStream::connect("127.0.0.1:7878").unwrap()).collect();

    other.get("/v1/sandboxes").expect(200);
    operator.get("/v1/sandboxes").expect(200);
    await_close(leaked.remove(0));
    drop(followers);
    until("its share is free again", || hoarder.get("/v1/me").status == 200);
}

#[test]
fn followers_get_every_event_in_order_however_far_behind_they_are() {
    let rig = Rig::start(&[]);
    let api = rig.api();
    let follow = |query: &str| Events::new(api.request("GET", &format!("/v1/events?follow=true&{query}")));
    let early: Vec<_> = (0..20).map(|_| follow("")).collect();
    let keys = in_parallel(250, 8, |_| api.post("/v1/keys", json!({})).expect(201));

    let all = api.list("/v1/events");
    for follower in early.into_iter().chain([follow("")]) {
        assert_eq!(Vec::from_iter(follower.take(all.len()).map(|(_, event)| event)), all);
    }
    let id = keys[0]["id"].as_str().unwrap();
    let of_one = follow(&format!("subject={id}"));
    api.delete(&format!("/v1/keys/{id}")).expect(200);
    assert_eq!(
        Vec::from_iter(of_one.take(2).map(|(_, event)| event["action"].clone())),
        ["key.created", "key.revoked"]
    );
}

#[test]
#[ignore = "it is left out to keep `./dev test` quick: run `./dev slow-tests`"]
fn keys_and_postings_are_paged_and_dead_keys_are_pruned() {
    let rig = Rig::start(&["--reconcile-seconds", "1", "--keep-events-days", "0.00002"]);
    let api = rig.api();
    in_parallel(450, 8, |_| api.post("/v1/credits", json!({"amount_micros": 1})).expect(201));
    let postings = api.list("/v1/credits/postings");
    assert_eq!(postings.len(), 900);
    assert_eq!(api.list("/v1/credits/postings?after=100&limit=250"), postings[200..700]);

    let made =
        [json!({}), json!({}), json!({"expires_in_seconds": 1})].map(|key| api.post("/v1/keys", key).expect(201));
    let ids = |query: &str| column(&api.get(&format!("/v1/keys?{query}")).expect(200), "id");
    let all = ids("");
    assert_eq!(ids(&format!("after={}&limit=2", all[0])), all[1..3]);
    api.get("/v1/keys?after=absent").refused(404, "not_found", "`after`");

    api.delete(&format!("/v1/keys/{}", made[1]["id"].as_str().unwrap())).expect(200);
    until("the dead keys have gone", || ids("") == [&*all[0], made[0]["id"].as_str().unwrap()]);
}

#[test]
#[ignore = "it is left out to keep `./dev test` quick: run `./dev slow-tests`"]
fn visitors_past_the_limit_of_open_connections_wait_their_turn() {
    let rig = Rig::start(&["--preview-suffix", "mayfly.test"]);
    let sandbox = rig.api().create(json!({"previews": "public"}));
    let server = "import http.server as s
s.ThreadingHTTPServer.request_queue_size = 512
s.ThreadingHTTPServer(('', 3000), s.SimpleHTTPRequestHandler).serve_forever()";
    sandbox.sh("echo page >/run/page");
    sandbox.spawn(json!({"argv": ["python", "-c", server], "cwd": "/run"}));
    until("it listens", || sandbox.get("/ports").expect(200)[0]["port"] == 3000);

    let host = format!("Host: 3000-{}.mayfly.test\r\n", sandbox.id);
    let statuses = in_parallel(400, 200, |_| status_of(&mut begin("GET /page", &host)));
    assert_eq!(statuses, [200; 400]);
}

#[test]
fn a_webhook_is_bounded_until_its_signature_has_been_checked() {
    const LENGTH: usize = 25 << 20;
    let rig = Rig::start(&[]);
    let internet = Internet::attach(&rig);
    let forge = Forge::attach(&rig, &internet, json!({}));
    let line = format!("POST /v1/hooks/{}", forge.registered["id"].as_str().unwrap());
    let head = |proof: &str| begin(&line, &format!("Host: localhost\r\nContent-Length: {LENGTH}\r\n{proof}"));

    // These are answered although no body ever comes.
    assert_eq!(status_of(&mut head("")), 401);
    assert_eq!(status_of(&mut head("X-Gitlab-Token: wrong\r\n")), 401);

    let mut forged = [(); 3].map(|()| head("X-Hub-Signature-256: sha256=00\r\n"));
    for connection in &mut forged {
        connection.write_all(&vec![b' '; LENGTH - 1]).unwrap();
    }
    for connection in &mut forged {
        connection.write_all(b" ").unwrap();
    }
    let mut statuses = forged.each_mut().map(status_of);
    statuses.sort_unstable();
    assert_eq!(statuses, [401, 401, 429]);
    assert!(forge.deliver("github", "ping", &json!({}))["ignored"].is_string());
}

#[test]
#[ignore = "it is left out to keep `./dev test` quick: run `./dev slow-tests`"]
fn a_receiver_of_callbacks_that_hangs_holds_up_only_its_own_organization() {
    let rig = Rig::start(&["--allow-outbound", "127.0.0.0/8"]);
    let api = rig.api();
    let other = rig.new_org("other");
    let _provider = Provider::attach(&api, 1);
    let hanging = Server::start(|_, wire| wire.hang());
    let prompt = Server::start(|_, wire| wire.answer("200 OK", b""));
    let run = |api: &Api, receiver: &Server| {
        let callback = json!({"url": receiver.url, "secret": "secret"});
        api.start_run(json!({"prompt": "a task", "max_cost_micros": 0, "callback": callback}))
    };

    let stuck = in_parallel(20, 4, |_| run(&api, &hanging));
    until("its share of callbacks hangs", || hanging.received().len() >= 16);
    run(&other, &prompt);
    until("the other's has arrived", || prompt.received().len() == 1);
    assert_eq!(hanging.received().len(), 16);
    assert!(stuck.iter().all(|run| api.list(&format!("{run}/deliveries")).is_empty()));
}
