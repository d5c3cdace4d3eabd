//! Reading, writing and listing a sandbox's files.

use std::io::{Read, Write};

use mayfly_qemu_tests::{Rig, until};
use serde_json::json;

#[test]
fn files_are_written_read_listed_and_removed() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    let odd = "path=/new/dir/%24(id)%20%C3%A9%22%0A.txt";
    let written = sandbox.put_file(odd, "content").expect(200);
    assert_eq!(written["size"], 7);
    assert_eq!(written["mode"], "0644");
    assert_eq!(sandbox.get(&format!("/fs?{odd}")).text, "content");
    sandbox.sh("cd /new; ln -s dir link; ln -s absent dangling; mkfifo pipe");
    let listing = sandbox.get("/fs/dir?path=/new").expect(200);
    let entries = listing["entries"].as_array().unwrap().iter().map(|entry| json!([entry["name"], entry["is_dir"]]));
    assert_eq!(
        entries.collect::<serde_json::Value>(),
        json!([["dangling", false], ["dir", true], ["link", true], ["pipe", false]])
    );
    assert_eq!(sandbox.get("/fs/dir?path=/new/dir").expect(200)["entries"][0]["name"], "$(id) é\"\n.txt");

    sandbox.put_file("path=/home/user/bin/run&mode=750&user=user", "first").expect(200);
    sandbox.sh("ln -s /home/user/bin/run /via");
    sandbox.put_file("path=/via", "second").expect(200);
    assert_eq!(sandbox.sh("cd /home/user; stat -c '%U %a' bin bin/run; cat bin/run"), "user 755\nuser 750\nsecond");
    sandbox.put_file("path=/etc/hosts", "192.0.2.1 named\n").expect(200);
    assert_eq!(sandbox.sh("getent hosts named | cut -c-9"), "192.0.2.1");
    assert!(sandbox.get("/fs?path=/proc/version").text.starts_with("Linux version"));

    for route in ["/fs", "/fs/dir", "/fs/stat"] {
        sandbox.get(&format!("{route}?path=/absent")).refused(404, "not_found", "/absent");
        sandbox.get(&format!("{route}?path=relative")).refused(400, "invalid_request", "absolute");
    }
    sandbox.get("/fs?path=/new").refused(400, "invalid_request", "a directory");
    sandbox.get("/fs?path=/new/pipe").refused(400, "invalid_request", "not a regular file");
    sandbox.put_file("path=/etc/x&user=user", "x").refused(400, "invalid_request", "Permission denied");
    sandbox.put_file("path=/new", "x").refused(400, "invalid_request", "a directory");
    sandbox.delete("/fs?path=/new/..").refused(400, "invalid_request", "root directory");
    sandbox.delete("/fs?path=/new/link").expect(204);
    sandbox.get(&format!("/fs/stat?{odd}")).expect(200);
    sandbox.delete("/fs?path=/new").expect(204);
    sandbox.delete("/fs?path=/new").refused(404, "not_found", "/new");
}

#[test]
fn an_upload_that_fails_leaves_the_old_file_and_nothing_else() {
    let rig = Rig::start(&[]);
    let sandbox = rig.create();
    sandbox.sh("mkdir /small; mount -t tmpfs -o size=1m small /small; echo old > /small/file");
    let names = || sandbox.sh("ls -A /small");

    let too_much = reqwest::blocking::Body::sized(std::io::repeat(1).take(3 << 20), 3 << 20);
    sandbox.put_file("path=/small/file", too_much).refused(409, "guest_disk_full", "No space left");
    assert_eq!(names(), "file");

    let mut broken = std::net::TcpStream::connect("127.0.0.1:7878").unwrap();
    let path = sandbox.path("/fs?path=/small/file");
    let key = &sandbox.api.key;
    write!(broken, "PUT {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\nContent-Length: 100\r\n\r\nhalf")
        .unwrap();
    let is_open = || sandbox.succeeds("ls -l /proc/1/fd | grep /small/");
    until("the upload has begun", is_open);
    drop(broken);
    until("its file is closed", || !is_open());
    assert_eq!(names(), "file");
    assert_eq!(sandbox.sh("cat /small/file"), "old");
}
