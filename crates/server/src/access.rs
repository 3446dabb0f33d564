//! Who may call: the API key, and the rules for web pages.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::Server;
use crate::error::ApiError;

pub(crate) async fn guard(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let is_listed =
        |origin: &&HeaderValue| server.config.origins.iter().any(|listed| listed == "*" || *origin == listed);
    let listed_origin = headers.get(header::ORIGIN).filter(is_listed).cloned();
    let path = request.uri().path();
    let mut response = if listed_origin.is_some() && request.method() == Method::OPTIONS {
        preflight(headers)
    } else if listed_origin.is_none() && comes_from_a_foreign_page(&server, &request) {
        let message = "Pages from this origin may not call the server. Start it with --allow-origin to let them.";
        ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message).into_response()
    } else if (path.starts_with("/v1/") || path == "/metrics") && !has_key(&server, headers) {
        let message = "The API key is missing or wrong. Send it in the header \"Authorization: Bearer KEY\".";
        ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message).into_response()
    } else {
        next.run(request).await
    };
    server.metrics.count_response(response.status());
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::VARY, HeaderValue::from_static("Origin"));
    if let Some(origin) = listed_origin {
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

fn text(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Browsers ask before one site sends JSON to another, but two things get past that: a form, and a site whose name
/// has been made to resolve to this machine. Desktop apps also send an origin, with JSON, and are let through.
fn comes_from_a_foreign_page(server: &Server, request: &Request) -> bool {
    let headers = request.headers();
    let (origin, host) = (text(headers, header::ORIGIN), text(headers, header::HOST));
    if origin.split_once("://").is_none_or(|(_, site)| site != host) {
        let is_json = text(headers, header::CONTENT_TYPE).starts_with("application/json");
        return !origin.is_empty() && request.method() != Method::GET && !is_json;
    }
    let name = host.rsplit_once(':').filter(|_| !host.ends_with(']')).map_or(host, |(name, _port)| name);
    let is_local = name == "localhost" || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    !is_local && server.address.ip().is_loopback() && server.config.api_key.is_none()
}

fn has_key(server: &Server, headers: &HeaderMap) -> bool {
    let Some(key) = &server.config.api_key else { return true };
    let (scheme, given) = text(headers, header::AUTHORIZATION).split_once(' ').unwrap_or_default();
    // No early exit, so that the time taken does not tell how much was right.
    let difference = given.bytes().zip(key.bytes()).fold(0, |difference, (a, b)| difference | (a ^ b));
    scheme.eq_ignore_ascii_case("bearer") && given.len() == key.len() && difference == 0
}
