//! Who may call: the API key, and the rules for web pages (CORS).

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::error::ApiError;
use crate::server::Server;

/// The routes that need no API key. Every other route needs it.
const OPEN_PATHS: [&str; 5] = ["/health", "/", "/page/style.css", "/page/chat.js", "/page/markdown.js"];

pub(crate) async fn require_key(
    State(server): State<Arc<Server>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if !OPEN_PATHS.contains(&request.uri().path()) {
        check_key(&server, request.headers())?;
    }
    Ok(next.run(request).await)
}

pub(crate) fn check_key(server: &Server, headers: &HeaderMap) -> Result<(), ApiError> {
    let Some(key) = &server.config.api_key else { return Ok(()) };
    let (scheme, given) = header_text(headers, header::AUTHORIZATION).split_once(' ').unwrap_or_default();
    // A constant-time comparison, so that the time taken does not tell how much was right.
    let difference = given.bytes().zip(key.bytes()).fold(0, |difference, (a, b)| difference | (a ^ b));
    let is_right = scheme.eq_ignore_ascii_case("bearer") && given.len() == key.len() && difference == 0;
    if is_right { Ok(()) } else { Err(ApiError::InvalidApiKey) }
}

/// Answers CORS preflights, refuses pages of other sites, and sets the headers that browsers act on.
pub(crate) async fn check_origin(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let is_allowed =
        |origin: &&HeaderValue| server.config.origins.iter().any(|allowed| allowed == "*" || *origin == allowed);
    let allowed_origin = request.headers().get(header::ORIGIN).filter(is_allowed).cloned();
    let mut response = if allowed_origin.is_some() && request.method() == Method::OPTIONS {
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

/// Detects the two ways in which another site's page can reach the server without a CORS preflight.
fn is_from_foreign_page(server: &Server, request: &Request) -> bool {
    let headers = request.headers();
    let (origin, host) = (header_text(headers, header::ORIGIN), header_text(headers, header::HOST));
    let is_same_origin = origin.split_once("://").is_some_and(|(_, site)| site == host);
    if is_same_origin {
        // DNS rebinding: the site's name has been made to resolve to this machine.
        let name = host.rsplit_once(':').filter(|_| !host.ends_with(']')).map_or(host, |(name, _port)| name);
        let is_local = name == "localhost" || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        !is_local && server.address.ip().is_loopback() && server.config.api_key.is_none()
    } else {
        // A cross-site form post. Desktop apps send an origin too, but with JSON, which a form cannot.
        let is_json = header_text(headers, header::CONTENT_TYPE).starts_with("application/json");
        !origin.is_empty() && request.method() != Method::GET && !is_json
    }
}

fn header_text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
