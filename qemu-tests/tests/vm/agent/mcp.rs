//! The MCP server, and signing in to it.

use std::collections::HashMap;
use std::process::Command;

use base64::Engine;
use mayfly_qemu_tests::{Provider, Reply, Rig, URL, assert_contains, succeeded};
use reqwest::Url;
use serde_json::{Value, json};
use sha2::Digest;

use crate::support::cli::mayfly;
use crate::support::peers::script;

#[test]
fn the_official_clients_start_a_run_and_get_its_result_by_key_and_by_oauth() {
    let rig = Rig::start(&[]);
    let Some(mut python) = script(&rig, "mcp_client") else { return };
    let Some(tools) = mayfly_qemu_tests::given("MAYFLY_TEST_NODE") else { return };
    let api = rig.api();
    let provider = Provider::attach(&rig.api(), 1_000_000);
    succeeded(python.args([&format!("{URL}/mcp"), &api.key]));
    let mut node = Command::new("node");
    node.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("NODE_PATH", tools.parent().unwrap());
    succeeded(node.args([
        concat!(env!("CARGO_MANIFEST_DIR"), "/node/mcp_client.cjs"),
        &format!("{URL}/mcp/"),
        &api.key,
    ]));
    assert_eq!(provider.asked("mcp").len(), 4);
    assert_eq!(api.credits(), [1_000_000 - 4 * 200, 0]);
}

#[test]
fn a_token_is_for_mcp_alone_works_under_any_host_name_and_dies_with_its_key_or_a_replay() {
    let rig = Rig::start(&["--public-url", "https://mayfly.example.test/"]);
    let api = rig.api();
    let stranger = rig.api_with("none");
    let http = reqwest::blocking::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .redirect(reqwest::redirect::Policy::none())
        .build()
        .unwrap();
    let post = |path: &str, fields: &[(&str, &str)]| {
        let form = Url::parse_with_params(URL, fields).unwrap().query().unwrap().to_owned();
        Reply::read(http.post(format!("{URL}{path}")).body(form).send().unwrap()).unwrap()
    };
    let call = |token: &Value, tool: &str, origin: &str| {
        let message =
            json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": {}}});
        let request = rig
            .api_with(token.as_str().unwrap())
            .request("POST", "/mcp")
            .json(&message)
            .header("Host", "mayfly.example.test");
        Reply::read(
            request.header("Accept", "application/json, text/event-stream").header("Origin", origin).send().unwrap(),
        )
        .unwrap()
    };
    let own = "https://mayfly.example.test";
    let challenge = call(&json!("none"), "get_credits", own);
    assert_eq!(
        challenge.headers["www-authenticate"],
        format!("Bearer resource_metadata=\"{own}/.well-known/oauth-protected-resource/mcp\"")
    );
    assert_eq!(stranger.get("/.well-known/oauth-protected-resource/mcp").expect(200)["resource"], format!("{own}/mcp"));
    assert_eq!(
        stranger.get("/.well-known/oauth-authorization-server").expect(200)["token_endpoint"],
        format!("{own}/oauth/token")
    );
    assert_eq!(call(&json!(api.key), "get_credits", "https://other.test").status, 403);

    for uri in ["http://other.test/", "javascript:alert(1)"] {
        assert_eq!(
            stranger.post("/oauth/register", json!({"redirect_uris": [uri]})).expect(400)["error"],
            "invalid_redirect_uri"
        );
    }
    let client = stranger.post("/oauth/register", json!({"redirect_uris": ["http://127.0.0.1:1/back"]})).expect(201);
    let client = client["client_id"].as_str().unwrap();
    let verifier = "v".repeat(43);
    let back = "http://127.0.0.1:2/back";
    let digest = base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(sha2::Sha256::digest(&verifier));
    let sign_in = |key: &str, change: (&str, &str)| {
        let mut query =
            HashMap::from([("client_id", client), ("redirect_uri", back), ("response_type", "code"), ("state", "a&b")]);
        query.extend([("code_challenge", &*digest), ("code_challenge_method", "S256"), change]);
        post(
            &format!("/oauth/authorize?{}", Url::parse_with_params(URL, query).unwrap().query().unwrap()),
            &[("key", key)],
        )
    };
    let key = mayfly(&rig, &["key", "create", "--role", "read-only"]);
    let forged = format!("{client}a");
    for change in [
        ("redirect_uri", "https://other.test/"),
        ("code_challenge_method", "plain"),
        ("resource", "https://other.test/mcp"),
        ("client_id", &forged),
    ] {
        assert_eq!(sign_in(&key, change).status, 400, "{change:?}");
    }
    assert_contains(&sign_in("mf_guessed", ("", "")).text, "Not signed in");
    let code = || {
        let location = sign_in(&key, ("resource", &format!("{own}/mcp/"))).headers["location"]
            .to_str()
            .unwrap()
            .parse::<Url>()
            .unwrap();
        let fields: HashMap<_, _> = location.query_pairs().into_owned().collect();
        assert_eq!([&fields["state"], &fields["iss"]], ["a&b", own]);
        fields["code"].clone()
    };
    let redeem = |code: &str, verifier: &str| {
        post(
            "/oauth/token",
            &[("grant_type", "authorization_code"), ("client_id", client), ("code", code), ("code_verifier", verifier)],
        )
    };
    let refresh = |tokens: &Value| {
        post(
            "/oauth/token",
            &[
                ("grant_type", "refresh_token"),
                ("client_id", client),
                ("refresh_token", tokens["refresh_token"].as_str().unwrap()),
            ],
        )
    };
    assert_eq!(redeem(&code(), "another").expect(400)["error"], "invalid_grant");

    let used = code();
    let first = redeem(&used, &verifier).expect(200);
    assert_contains(&call(&first["access_token"], "get_credits", own).text, "balance_micros");
    assert_contains(&call(&first["access_token"], "create_sandbox", own).text, "forbidden");
    rig.api_with(first["access_token"].as_str().unwrap()).get("/v1/credits").expect(401);
    let second = refresh(&first).expect(200);
    let twin = refresh(&first).expect(200);
    assert_eq!([&second, &twin].map(|tokens| call(&tokens["access_token"], "get_credits", own).status), [200, 200]);
    assert_eq!([&twin, &second, &first].map(|tokens| refresh(tokens).status), [200, 400, 400]);
    redeem(&used, &verifier).expect(400);

    let used = code();
    let copied = redeem(&used, &verifier).expect(200);
    assert_eq!([redeem(&used, &verifier).status, call(&copied["access_token"], "get_credits", own).status], [400, 401]);
    let third = redeem(&code(), &verifier).expect(200);
    mayfly(&rig, &["key", "revoke", rig.api_with(&key).get("/v1/me").expect(200)["key"]["id"].as_str().unwrap()]);
    assert_eq!([call(&third["access_token"], "get_credits", own).status, refresh(&third).status], [401, 400]);
}
