//! Containers inside sandboxes.

use mayfly_qemu_tests::{Image, Layer, Rig, in_parallel};
use serde_json::json;

const COMPOSE: &str = r#"
services:
  db:
    image: postgres
    user: postgres
    command: sh -c 'cd /usr/lib/postgresql/*/bin; ./initdb -N /tmp/db; echo host all all all trust >>/tmp/db/pg_hba.conf; exec ./postgres -D /tmp/db -k /tmp -h "*"'
    ports: ["5432:5432"]
  web:
    image: web
    command: httpd -f -p 80 -h /etc
    ports: ["8080:80"]
    depends_on: [db]
"#;

#[test]
#[ignore = "it needs an image of PostgreSQL: run `./dev postgres-tests`"]
fn two_sandboxes_run_the_same_compose_file_each_with_a_database_of_its_own() {
    let Some(root) = mayfly_qemu_tests::given("MAYFLY_TEST_POSTGRES") else { return };
    let Some(web) = Layer::busybox() else { return };
    let rig = Rig::start(&[]);
    let loaded = rig.api().create(json!({"template": "containers", "memory_mb": 1024, "network": {"egress": "none"}}));
    for (name, root) in [("postgres", std::fs::read(root).unwrap()), ("web", web.bytes())] {
        let image = Image::new(json!({"Env": ["PATH=/usr/bin:/bin"]}), vec![root]);
        loaded.put_file("path=/image", image.archive(&format!("docker.io/library/{name}:latest"))).expect(200);
        loaded.sh("docker load --input /image; rm /image");
    }
    loaded.put_file("path=/root/compose.yaml", COMPOSE).expect(200);
    let snapshot = loaded.snapshot();
    loaded.destroy();

    in_parallel(2, 2, |number| {
        let sandbox = rig.api().restore(&snapshot);
        sandbox.sh("docker compose up --detach");
        let wait =
            |script: &str| sandbox.sh(&format!("for _ in $(seq 200); do {script} && exit; sleep 1; done; exit 1"));
        let psql = "docker exec root_db_1 sh -c '/usr/lib/postgresql/*/bin/psql -Atq -h db -c \"$0\"'";
        assert_eq!(
            wait(&format!("{psql} 'create table only_one as select {number} n; table only_one'")),
            number.to_string()
        );
        sandbox.sh("docker exec root_web_1 nc db 5432 </dev/null && : </dev/tcp/127.0.0.1/5432");
        assert!(wait("curl --silent --fail localhost:8080/passwd").contains("app:x:1234"));
        sandbox.destroy();
    });
    rig.assert_no_machines();
}
