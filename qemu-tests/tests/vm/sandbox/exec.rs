//! Running commands in a sandbox: their input, output, limits and ends.

use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use mayfly_qemu_tests::{Rig, assert_contains, until};
use serde_json::{Value, json};

#[test]
fn a_command_gets_its_arguments_environment_directory_user_and_input() {
    let rig = Rig::start(&[]);
    let sandbox = rig.api().create(json!({"env": {"A": "sandbox", "B": "sandbox"}}));
    let stdout = |request| sandbox.exec(request)["stdout"].clone();
    assert_eq!(stdout(json!({"argv": ["printf", "%s|", "a b", "$HOME", "", "'; id"]})), "a b|$HOME||'; id|");
    assert_eq!(
        stdout(json!({"cmd": "echo $A $B; id -un; pwd", "env": {"B": "$(id)"}})),
        "sandbox $(id)\nroot\n/root\n"
    );
    assert_eq!(
        stdout(json!({"cmd": "id -un; pwd; sudo id -un > /dev/stdout", "user": "user"})),
        "user\n/home/user\nroot\n"
    );
    assert_eq!(stdout(json!({"cmd": "pwd", "cwd": "/var/lib"})), "/var/lib\n");
    assert_eq!(stdout(json!({"cmd": "cat"})), "");
    let input = "é".repeat(600_000);
    assert!(stdout(json!({"cmd": "cat", "stdin": input})) == input);
    assert_eq!(stdout(json!({"cmd": "echo unread", "stdin": input})), "unread\n");

    let failed = sandbox.exec(json!({"cmd": "echo out; echo err >&2; exit 7"}));
    assert_eq!(failed["stdout"], "out\n");
    assert_eq!(failed["stderr"], "err\n");
    assert_eq!(failed["exit_code"], 7);
    assert_eq!(sandbox.exec(json!({"cmd": "kill -40 $$"}))["exit_code"], 168);
    assert_eq!(sandbox.exec(json!({"cmd": "yes | head -n 1; exit ${PIPESTATUS[0]}"}))["exit_code"], 141);
    sandbox.post("/exec", json!({"argv": ["absent"]})).refused(400, "command_not_found", "absent");
    sandbox.post("/exec", json!({"argv": ["/etc/passwd"]})).refused(400, "invalid_request", "Permission denied");
    sandbox.post("/exec", json!({"cmd": "id", "user": "nemo"})).refused(400, "invalid_request", "nemo");
    sandbox.post("/exec", json!({"cmd": "id", "cwd": "/absent"})).refused(400, "invalid_request", "/absent");
}

#[test]
fn text_arrives_whole_and_bytes_exactly() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    let script = r"printf '\xe2\x82'; sleep 0.3; printf '\xac\xe2\x80\xa8\xff\x00\xe2'";
    let text = "€\u{2028}\u{fffd}\0\u{fffd}";
    let bytes = b"\xe2\x82\xac\xe2\x80\xa8\xff\x00\xe2";
    assert_eq!(sandbox.exec(json!({"cmd": script}))["stdout"], text);
    assert_eq!(sandbox.stream(json!({"cmd": script})).finish().0, text);
    let raw = sandbox.post("/exec/stream", json!({"cmd": script})).text;
    assert!(raw.contains(r"\u2028"), "{raw}");
    assert!(!raw.contains('\u{2028}'), "{raw}");

    let decode = |chunk: &Value| BASE64_STANDARD.decode(chunk.as_str().unwrap()).unwrap();
    let events = sandbox.stream(json!({"cmd": script, "encoding": "base64"})).filter(|(name, _)| name == "stdout");
    assert_eq!(events.flat_map(|(_, data)| decode(&data["chunk"])).collect::<Vec<_>>(), bytes);
    let all: Vec<u8> = (0..200_000).map(|number| (number % 251) as u8).collect();
    let echoed = sandbox.exec(json!({"cmd": "cat", "encoding": "base64", "stdin": BASE64_STANDARD.encode(&all)}));
    assert!(decode(&echoed["stdout"]) == all);
}

#[test]
fn a_background_child_outlives_its_command_and_is_reaped() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    assert_eq!(sandbox.sh("sleep 3000 & echo hi"), "hi");
    assert_eq!(sandbox.sh("ps -C sleep -o ppid=").trim(), "1");
    sandbox.sh("(until [ -e /go ]; do sleep 0.1; done; head -c 1000000 /dev/zero && touch /written) & true");
    sandbox.sh("touch /go; pkill -f 'slee[p] 3000'");
    until("the child has written to its old output", || sandbox.succeeds("test -e /written"));
    until("no zombie is left", || !sandbox.succeeds("ps -eo stat= | grep Z || pgrep sleep"));
}

#[test]
fn a_timeout_or_a_kill_ends_the_whole_tree() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    let tree = "sleep 300 & setsid sleep 300 & (nohup sleep 300 &); echo up; wait";
    // An emulated guest is slow the first time that it runs anything.
    sandbox.sh("setsid sleep 0 & (nohup sleep 0 &); wait");
    let reply = sandbox.post("/exec", json!({"cmd": tree, "timeout_seconds": 10}));
    reply.refused(504, "timeout", "timeout");
    assert_eq!(reply.expect(504)["stdout"], "up\n");
    assert_eq!(reply.expect(504)["exit_code"], 124);
    assert!(!sandbox.succeeds("pgrep sleep"));

    let (_, (last, data)) = sandbox.stream(json!({"cmd": tree, "timeout_seconds": 2})).finish();
    assert_eq!(last, "error");
    assert_eq!(data["code"], "timeout");
    assert!(!sandbox.succeeds("pgrep sleep"));

    let process = sandbox.spawn(json!({"cmd": tree}));
    let mut output = sandbox.follow(&format!("{process}/output"));
    output.until_output("up");
    sandbox.delete(&process).expect(204);
    assert_eq!(output.finish().1.1["exit_code"], 137);
    assert!(!sandbox.succeeds("pgrep sleep"));
}

#[test]
fn a_destroy_fails_the_commands_under_it_and_says_why() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    let mut streamed = sandbox.stream(json!({"cmd": "echo up; sleep 3000"}));
    streamed.until_output("up");
    thread::scope(|scope| {
        let waiting = scope.spawn(|| sandbox.post("/exec", json!({"cmd": "touch /waiting; sleep 3000"})));
        until("the command runs", || sandbox.get("/fs/stat?path=/waiting").status == 200);
        sandbox.destroy();
        waiting.join().unwrap().refused(410, "sandbox_ended", "destroyed on request");
    });
    let (_, (last, data)) = streamed.finish();
    assert_eq!(last, "error");
    assert_eq!(data["code"], "sandbox_ended");
    sandbox.post("/exec", json!({"cmd": "true"})).refused(404, "not_found", "destroyed on request");
}

#[test]
fn a_reader_that_never_reads_holds_up_only_its_own_command() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    let stalled = sandbox.stream(json!({"cmd": "seq 1 100000000"}));
    let written = || sandbox.api.list(&sandbox.path("/processes"))[0]["output_bytes"].as_u64().unwrap();
    until("the first command is made to wait", || {
        let before = written();
        assert_eq!(sandbox.sh("sleep 1; echo second"), "second");
        before > 0 && written() == before
    });
    // All that it wrote is in socket buffers, or in the bounded ones at each end.
    assert!(written() < 32 << 20, "{}", written());
    assert!(rig.memory_mib("VmHWM") < 100.0);

    let mut text = String::new();
    let goal = written() as usize + (2 << 20);
    for (_, data) in stalled.filter(|(name, _)| name == "stdout") {
        text += data["chunk"].as_str().unwrap();
        if text.len() > goal {
            break;
        }
    }
    assert!(text[..text.rfind('\n').unwrap()].lines().zip(1..).all(|(line, number)| line == number.to_string()));
}

#[test]
fn a_background_command_is_listed_fed_signalled_and_reattached() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    let script =
        "trap 'echo bye; exit 9' TERM; while read line; do echo \"got $line\"; done; echo closed; sleep 300 & wait";
    let process = sandbox.spawn(json!({"cmd": script, "open_stdin": true}));
    let feed = |query: &str, text: &'static str| {
        let request = sandbox.api.request("POST", &sandbox.path(&format!("{process}/stdin{query}")));
        request.body(text).send().unwrap().status()
    };
    let listed = sandbox.api.list(&sandbox.path("/processes"));
    assert!(listed.iter().any(|found| found["command"] == script && found["exit"].is_null()), "{listed:?}");

    assert_eq!(feed("", "one\n"), 204);
    let (_, offset) = sandbox.follow(&format!("{process}/output")).until_output("got one\n");
    assert_eq!(feed("?close=true", "two\n"), 204);
    assert_eq!(feed("", "three\n"), 409);
    let mut output = sandbox.follow(&format!("{process}/output?offset={offset}"));
    assert_eq!(output.until_output("closed\n").0, "got two\nclosed\n");
    sandbox.post(&format!("{process}/signal"), json!({"signal": "SIGTERM"})).expect(204);
    let (rest, (_, exit)) = output.finish();
    assert_eq!(rest, "bye\n");
    assert_eq!(exit["exit_code"], 9);
    assert_eq!(sandbox.follow(&format!("{process}/output")).finish().0, "got one\ngot two\nclosed\nbye\n");
    sandbox.post(&format!("{process}/signal"), json!({"signal": 15})).refused(409, "conflict", "exited");
    sandbox.post(&format!("{process}/signal"), json!({"signal": "LOUD"})).refused(400, "invalid_request", "LOUD");
    sandbox.get("/processes/absent").refused(404, "not_found", "absent");

    // With no reader it is not held up; it keeps its last MiB and says what is missing.
    let chatty = sandbox.spawn(json!({"cmd": "head -c 3145728 /dev/zero"}));
    until("it has exited", || !sandbox.get(&chatty).expect(200)["exit"].is_null());
    let mut output = sandbox.follow(&format!("{chatty}/output"));
    assert_eq!(output.find(|(name, _)| name == "gap").unwrap().1["offset"], 2 << 20);
    assert_eq!(output.finish().0.len(), 1 << 20);
}

#[test]
fn a_terminal_has_a_size_and_job_control() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    let shell = sandbox.spawn(json!({"argv": ["bash", "--norc"], "user": "user", "pty": {"rows": 30, "cols": 100}}));
    let mut screen = sandbox.follow(&format!("{shell}/output"));
    let press = |keys: &'static str| {
        assert_eq!(
            sandbox.api.request("POST", &sandbox.path(&format!("{shell}/stdin"))).body(keys).send().unwrap().status(),
            204
        );
    };
    press("stty size; tty\n");
    assert_contains(&screen.until_output("/dev/pts/").0, "30 100");
    sandbox.post(&format!("{shell}/resize"), json!({"rows": 40, "cols": 120})).expect(204);
    press("stty size; sleep 3000\n");
    screen.until_output("40 120");
    until("sleep runs", || sandbox.succeeds("pgrep sleep"));
    press("\x03");
    until("sleep is interrupted", || !sandbox.succeeds("pgrep sleep"));
    press("exit 4\n");
    assert_eq!(screen.finish().1.1["exit_code"], 4);
    assert_eq!(
        sandbox.exec(json!({"cmd": "cat", "stdin": "no newline", "pty": {"rows": 9, "cols": 80}}))["exit_code"],
        0
    );
}
