//! The OAuth endpoints that MCP's specification asks for: discovery, registration, sign-in with PKCE, and refresh.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use mayfly_tenancy::Need;
use mayfly_tenancy::oauth::{ACCESS_LIFE, Client, Proof};
use mayfly_types::{Code, Error, limits};
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use crate::backend::Backend;
use crate::http::auth::note_use;
use crate::http::extract::whole;

pub const RESOURCE_METADATA: &str = "/.well-known/oauth-protected-resource";
const MAX_BODY_BYTES: usize = 64 << 10;
const PAGE_HEADERS: [(&str, &str); 4] = [
    ("content-security-policy", "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"),
    ("x-frame-options", "DENY"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
];

type Fields = HashMap<String, String>;
type Shared = State<Arc<Backend>>;

/// An error as OAuth spells it.
struct Refusal(&'static str, String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let kind = match error.code.status() {
            401 => "invalid_grant",
            500.. => "server_error",
            _ => "invalid_request",
        };
        Self(kind, error.error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self.0 {
            "invalid_client" => StatusCode::UNAUTHORIZED,
            "server_error" => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        (status, Json(json!({"error": self.0, "error_description": self.1}))).into_response()
    }
}

/// The API's own URL as this client knows it, with no final slash.
pub fn origin(backend: &Backend, headers: &HeaderMap) -> String {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    let host = host
        .filter(|host| host.chars().all(|c| c.is_ascii_alphanumeric() || "_.-:[]".contains(c)))
        .unwrap_or("localhost");
    let scheme = if backend.previews.is_secure(headers) { "https" } else { "http" };
    backend.public_url.as_ref().map_or_else(|| format!("{scheme}://{host}"), |url| url.trim_end_matches('/').into())
}

async fn resource(State(backend): Shared, uri: Uri, headers: HeaderMap) -> Json<Value> {
    let origin = origin(&backend, &headers);
    let slash = if uri.path().ends_with("/mcp/") { "/" } else { "" };
    Json(json!({
        "resource": format!("{origin}/mcp{slash}"), "authorization_servers": [origin], "resource_name": "Mayfly",
        "bearer_methods_supported": ["header"],
    }))
}

async fn server(State(backend): Shared, headers: HeaderMap) -> Json<Value> {
    let origin = origin(&backend, &headers);
    let [authorize, token, register] = ["authorize", "token", "register"].map(|name| format!("{origin}/oauth/{name}"));
    Json(json!({
        "issuer": origin, "authorization_endpoint": authorize, "token_endpoint": token, "registration_endpoint": register,
        "response_types_supported": ["code"], "grant_types_supported": ["authorization_code", "refresh_token"],
        "code_challenge_methods_supported": ["S256"], "token_endpoint_auth_methods_supported": ["none"],
        "authorization_response_iss_parameter_supported": true,
    }))
}

fn is_loopback(url: &Url) -> bool {
    url.scheme() == "http" && matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
}

/// HTTPS, loopback, or an application's own scheme.
fn is_safe_redirect(uri: &str) -> bool {
    let runs_or_leaks = ["http", "javascript", "data", "vbscript", "file", "blob", "about", "ftp", "ws", "wss"];
    Url::parse(uri)
        .is_ok_and(|url| url.fragment().is_none() && (is_loopback(&url) || !runs_or_leaks.contains(&url.scheme())))
}

#[derive(Deserialize)]
struct Registration {
    client_name: Option<String>,
    redirect_uris: Vec<String>,
}

async fn register(State(backend): Shared, body: Body) -> Result<Response, Refusal> {
    let Registration { client_name, redirect_uris } = serde_json::from_slice(&whole(body, MAX_BODY_BYTES).await?)
        .map_err(|error| Refusal("invalid_client_metadata", format!("{:.300}", error.to_string())))?;
    if redirect_uris.is_empty() || !redirect_uris.iter().all(|uri| is_safe_redirect(uri)) {
        return Err(Refusal(
            "invalid_redirect_uri",
            "each must be HTTPS, loopback or an application's own scheme".into(),
        ));
    }
    let client = Client { name: client_name.unwrap_or("An unnamed client".into()), redirect_uris };
    limits::text("client_name", &client.name, limits::NAME_BYTES)?;
    let registered = json!({
        "client_id": backend.tenancy.client_id(&client)?, "client_name": client.name, "redirect_uris": client.redirect_uris,
        "token_endpoint_auth_method": "none", "grant_types": ["authorization_code", "refresh_token"], "response_types": ["code"],
    });
    Ok((StatusCode::CREATED, Json(registered)).into_response())
}

fn fields(form: &[u8]) -> Fields {
    url::form_urlencoded::parse(form).into_owned().filter(|(_, value)| !value.is_empty()).collect()
}

fn check_resource(fields: &Fields, origin: &str) -> Result<(), Refusal> {
    let plain = |uri: &str| {
        Url::parse(uri).ok().map(|url| url.as_str().trim_end_matches('/').trim_end_matches("/mcp").to_owned())
    };
    match fields.get("resource").is_none_or(|resource| plain(resource) == plain(origin)) {
        true => Ok(()),
        false => Err(Refusal("invalid_target", format!("the only resource here is {origin}/mcp"))),
    }
}

/// A request for a sign-in that has passed every check.
struct SignIn {
    client: Client,
    client_id: String,
    challenge: String,
    redirect_uri: String,
    /// The redirect URL, with the parameters that go back whatever the answer is.
    back: Url,
}

impl SignIn {
    /// Anybody can register a client, so a mistake is shown, and sends nobody anywhere.
    fn read(backend: &Backend, uri: &Uri, headers: &HeaderMap) -> Result<Self, Refusal> {
        let mut fields = fields(uri.query().unwrap_or_default().as_bytes());
        let origin = origin(backend, headers);
        let invalid = |why: &str| Refusal("invalid_request", why.into());
        let client_id = fields.remove("client_id").unwrap_or_default();
        let client = backend.tenancy.client(&client_id).ok_or_else(|| invalid("the client is not registered"))?;
        let redirect_uri = fields.remove("redirect_uri").or(client.redirect_uris.first().cloned()).unwrap_or_default();
        // A program on its user's own machine takes whichever port is free.
        let portless = |uri: &str| {
            let mut url = Url::parse(uri).ok().filter(is_loopback)?;
            url.set_port(None).ok().map(|()| url)
        };
        let is_it = |known: &String| {
            *known == redirect_uri || portless(known).is_some_and(|known| Some(known) == portless(&redirect_uri))
        };
        let back = Url::parse(&redirect_uri).ok().filter(|_| client.redirect_uris.iter().any(is_it));
        let mut back = back.ok_or_else(|| invalid("`redirect_uri` is not one that the client registered"))?;
        check_resource(&fields, &origin)?;
        let has = |name: &str, value: &str| fields.get(name).is_some_and(|given| given == value);
        let challenge = fields.get("code_challenge").filter(|challenge| challenge.len() == 43).cloned();
        let challenge = challenge.filter(|_| has("response_type", "code") && has("code_challenge_method", "S256"));
        let challenge =
            challenge.ok_or_else(|| invalid("it needs `response_type=code`, and a `code_challenge` by S256"))?;
        back.query_pairs_mut().extend_pairs(fields.get_key_value("state")).append_pair("iss", &origin);
        Ok(Self { client, client_id, challenge, redirect_uri, back })
    }

    fn page(&self, status: StatusCode, problem: &str) -> Response {
        let escape = |text: &str| {
            text.chars()
                .map(|c| if "&<>\"'{".contains(c) { format!("&#{};", c as u32) } else { c.into() })
                .collect::<String>()
        };
        let target = if self.back.scheme().starts_with("http") {
            self.back.host_str().unwrap_or_default()
        } else {
            self.back.scheme()
        };
        let values = [("{client}", &*self.client.name), ("{target}", target), ("{problem}", problem)];
        let page = values
            .iter()
            .fold(include_str!("sign_in.html").to_owned(), |page, (name, text)| page.replace(name, &escape(text)));
        (status, PAGE_HEADERS, Html(page)).into_response()
    }

    fn send_back(mut self, name: &str, value: &str) -> Response {
        self.back.query_pairs_mut().append_pair(name, value);
        (PAGE_HEADERS, Redirect::to(self.back.as_str())).into_response()
    }
}

async fn ask(State(backend): Shared, uri: Uri, headers: HeaderMap) -> Result<Response, Refusal> {
    Ok(SignIn::read(&backend, &uri, &headers)?.page(StatusCode::OK, ""))
}

/// There is no cookie, so another site's form can do nothing that it could not do with the key anyway.
async fn answer(State(backend): Shared, uri: Uri, headers: HeaderMap, body: Body) -> Result<Response, Refusal> {
    let sign_in = SignIn::read(&backend, &uri, &headers)?;
    let form = fields(&whole(body, MAX_BODY_BYTES).await?);
    if form.contains_key("deny") {
        return Ok(sign_in.send_back("error", "access_denied"));
    }
    let key = form.get("key").map_or("", |key| key.trim());
    let caller = backend.tenancy.authenticate(key).await.inspect(|caller| note_use(&backend, caller, key));
    let caller = match caller.and_then(|caller| caller.require(Need::Review).map(|()| caller)) {
        Err(error) if matches!(error.code, Code::Unauthorized | Code::Forbidden) => {
            return Ok(sign_in.page(StatusCode::FORBIDDEN, &format!("Not signed in: {error}.")));
        }
        caller => caller?,
    };
    let code = backend
        .tenancy
        .authorize(&caller, &sign_in.client_id, sign_in.challenge.clone(), sign_in.redirect_uri.clone())
        .await?;
    Ok(sign_in.send_back("code", &code))
}

async fn token(State(backend): Shared, headers: HeaderMap, body: Body) -> Result<Response, Refusal> {
    let form = fields(&whole(body, MAX_BODY_BYTES).await?);
    check_resource(&form, &origin(&backend, &headers))?;
    let field =
        |name: &str| form.get(name).cloned().ok_or_else(|| Refusal("invalid_request", format!("`{name}` is missing")));
    let client_id = field("client_id")?;
    backend
        .tenancy
        .client(&client_id)
        .ok_or_else(|| Refusal("invalid_client", "the client is not registered".into()))?;
    let proof = match &*field("grant_type")? {
        "authorization_code" => Proof::Code {
            code: field("code")?,
            verifier: field("code_verifier")?,
            redirect_uri: field("redirect_uri").ok(),
        },
        "refresh_token" => Proof::Refresh(field("refresh_token")?),
        _ => return Err(Refusal("unsupported_grant_type", "it must be authorization_code or refresh_token".into())),
    };
    let tokens = backend.tenancy.exchange(&client_id, proof).await?;
    let reply = json!({"token_type": "Bearer", "access_token": tokens.access, "refresh_token": tokens.refresh, "expires_in": ACCESS_LIFE.as_secs()});
    Ok(([(header::CACHE_CONTROL, "no-store")], Json(reply)).into_response())
}

/// Some clients sign in from a page. These routes take no cookie, and tell nothing that is not public or proven.
async fn open_to_pages(request: Request, next: Next) -> Response {
    let response = if request.method() == Method::OPTIONS {
        StatusCode::NO_CONTENT.into_response()
    } else {
        next.run(request).await
    };
    ([(header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"), (header::ACCESS_CONTROL_ALLOW_HEADERS, "*")], response)
        .into_response()
}

pub fn routes() -> Router<Arc<Backend>> {
    let routes = ["", "/mcp", "/mcp/"]
        .iter()
        .fold(Router::new(), |routes, rest| routes.route(&format!("{RESOURCE_METADATA}{rest}"), get(resource)));
    routes
        .route("/.well-known/oauth-authorization-server", get(server))
        .route("/oauth/register", post(register))
        .route("/oauth/token", post(token))
        .layer(axum::middleware::from_fn(open_to_pages))
        .route("/oauth/authorize", get(ask).post(answer))
}
