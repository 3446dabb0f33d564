//! Who may call: the API key, and the rules for web pages (CORS and DNS rebinding).

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::error::ApiError;
use crate::page;
use crate::server::Server;

/// Names that no public DNS server can give out: this machine's, and a container's names for its host.
const LOCAL_NAMES: [&str; 3] = ["localhost", "host.docker.internal", "host.containers.internal"];

pub(crate) async fn require_key(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if !is_open(request.uri().path()) {
        check_key(&server, request.headers())?;
    }
    Ok(next.run(request).await)
}

/// The routes that need no API key. Every other route needs it.
fn is_open(path: &str) -> bool {
    path == "/health" || page::is_file(path)
}

pub(crate) fn check_key(server: &Server, headers: &HeaderMap) -> Result<(), ApiError> {
    let Some(key) = &server.config.api_key else { return Ok(()) };
    let (scheme, given) = header_text(headers, header::AUTHORIZATION).split_once(' ').unwrap_or_default();
    let bearer = if scheme.eq_ignore_ascii_case("bearer") { given } else { "" };
    let is_right = |given: &str| {
        // A constant-time comparison, so that the time taken does not tell how much was right.
        let difference = given.bytes().zip(key.bytes()).fold(0, |difference, (a, b)| difference | (a ^ b));
        given.len() == key.len() && difference == 0
    };
    let anthropic = header_text(headers, HeaderName::from_static("x-api-key"));
    if is_right(bearer) || is_right(anthropic) { Ok(()) } else { Err(ApiError::InvalidApiKey) }
}

/// Answers CORS preflights, refuses pages of other sites, and sets the headers that browsers act on.
pub(crate) async fn check_origin(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let is_allowed =
        |origin: &&HeaderValue| server.config.origins.iter().any(|allowed| allowed == "*" || *origin == allowed);
    let allowed_origin = request.headers().get(header::ORIGIN).filter(is_allowed).cloned();
    let mut response = if let Err(error) = check_host(&server, request.headers()) {
        error.into_response()
    } else if allowed_origin.is_some() && request.method() == Method::OPTIONS {
        preflight(request.headers())
    } else if allowed_origin.is_none() && is_from_foreign_page(&server, &request) {
        ApiError::OriginNotAllowed.into_response()
    } else {
        next.run(request).await
    };
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::VARY, HeaderValue::from_static("Origin"));
    if let Some(origin) = allowed_origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("Retry-After"));
    }
    response
}

fn preflight(request: &HeaderMap) -> Response {
    let mut headers = HeaderMap::new();
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    if let Some(wanted) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
    }
    (StatusCode::NO_CONTENT, headers).into_response()
}

/// Guards against DNS rebinding, in which a site's name is made to resolve to this machine. The browser then takes the
/// site's requests for same-origin ones, and they need not have an `Origin`.
fn check_host(server: &Server, headers: &HeaderMap) -> Result<(), ApiError> {
    if !server.address.ip().is_loopback() || server.config.api_key.is_some() {
        return Ok(());
    }
    let host = String::from_utf8_lossy(headers.get(header::HOST).map_or(b"localhost", HeaderValue::as_bytes));
    let name = host_name(&host).to_ascii_lowercase();
    let origins =
        server.config.origins.iter().map(|origin| origin.split_once("://").map_or(&origin[..], |(_, site)| site));
    let mut allowed = server.config.hosts.iter().map(String::as_str).chain(origins).chain(LOCAL_NAMES).map(host_name);
    let is_allowed = name.ends_with(".localhost")
        || name.parse::<IpAddr>().is_ok()
        || allowed.any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(&name));
    if is_allowed { Ok(()) } else { Err(ApiError::HostNotAllowed { host: name }) }
}

/// A `Host` header without its port, the brackets of an IPv6 address or a final dot.
fn host_name(host: &str) -> &str {
    let name = host.rsplit_once(':').filter(|_| !host.ends_with(']')).map_or(host, |(name, _port)| name);
    name.trim_matches(['[', ']']).trim_end_matches('.')
}

/// Detects a request that another site's page can make without a CORS preflight.
fn is_from_foreign_page(server: &Server, request: &Request) -> bool {
    let headers = request.headers();
    let (origin, host) = (header_text(headers, header::ORIGIN), header_text(headers, header::HOST));
    if origin.is_empty() || origin.split_once("://").is_some_and(|(_, site)| site == host) {
        return false;
    }
    // Any site can get this origin, in a sandboxed frame.
    if origin == "null" && server.config.api_key.is_none() {
        return true;
    }
    // A cross-site form post. Desktop apps send an origin too, but with JSON, which a form cannot.
    let is_json = header_text(headers, header::CONTENT_TYPE).starts_with("application/json");
    request.method() != Method::GET && !is_json
}

fn header_text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
