//! The template `docker`.

use mayfly_qemu_tests::{Layer, Rig, Sandbox, assert_contains, given, until};
use serde_json::json;

const COMPOSE: &str = r#"
services:
  db:
    image: postgres
    user: postgres
    command: sh -c 'cd /usr/lib/postgresql/*/bin; ./initdb -N /tmp/db; exec ./postgres -D /tmp/db -k /tmp'
"#;
const PSQL: &str = "docker compose exec -T db sh -c '/usr/lib/postgresql/*/bin/psql -Atq -h localhost -c \"$0\"'";

fn import(sandbox: &Sandbox, name: &str, root: Vec<u8>) {
    sandbox.put_file("path=/root.tar", root).expect(200);
    sandbox.sh(&format!("docker import /root.tar {name} && rm /root.tar"));
}

#[test]
#[ignore = "it starts Docker Engine twice under emulation: run `./dev guest-tests`"]
fn docker_engine_works_straight_after_a_create_and_its_containers_live_on() {
    let Some(postgres) = given("MAYFLY_TEST_POSTGRES") else { return };
    let Some(busybox) = Layer::busybox() else { return };
    let rig = Rig::start(&["--registry-mirror", "docker.io=mirror.test", "--insecure-registry", "mirror.test"]);
    let request = json!({"template": "docker", "network": {"egress": "none"}, "ttl_seconds": 3600});
    let sandbox = rig.api().create(request);
    let info = sandbox.exec(json!({"cmd": "docker info", "user": "user"}));
    assert_contains(info["stdout"].as_str().unwrap(), "Storage Driver: overlay2");
    assert_contains(info["stdout"].as_str().unwrap(), "http://mirror.test");
    assert_eq!(info["stderr"], "");

    import(&sandbox, "busybox", busybox.bytes());
    sandbox.sh("docker network create app");
    sandbox.sh("docker run --detach --name web --network app --publish 8080:80 busybox httpd -f -h /etc");
    until("it serves", || sandbox.succeeds("curl --fail localhost:8080/passwd"));
    assert_contains(&sandbox.sh("docker run --rm --network app busybox wget -qO- web/passwd"), "app:x:1234");

    sandbox
        .sh("mkdir app; printf 'FROM busybox\\nRUN echo built >/word' >app/Dockerfile; docker buildx build -t app app");
    assert_eq!(sandbox.sh("docker run --rm app cat /word"), "built");
    let limited = sandbox.exec(json!({"cmd": "docker run --rm --memory 16m busybox tail /dev/zero"}));
    assert_eq!(json!([limited["exit_code"], limited["out_of_memory"]]), json!([137, true]), "{limited}");

    import(&sandbox, "postgres", std::fs::read(postgres).unwrap());
    sandbox.put_file("path=/root/compose.yaml", COMPOSE).expect(200);
    sandbox.sh("docker compose up --detach");
    until("PostgreSQL answers", || sandbox.succeeds(&format!("{PSQL} 'create table kept as select 7'")));

    let fork = sandbox.fork();
    sandbox.destroy();
    let assert_alive = || {
        assert_eq!(fork.sh(&format!("{PSQL} 'table kept'")), "7");
        assert_contains(&fork.sh("curl --silent localhost:8080/passwd"), "app:x:1234");
    };
    assert_alive();
    fork.hibernate();
    assert_alive();
    fork.hibernate();
    fork.post("/wake", json!({"cold": true})).expect(200);
    assert_eq!(fork.sh("docker run --rm app cat /word"), "built");
}
