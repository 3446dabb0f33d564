//! The chat page: its files, which are in `web`, and the route that renders its answers.
//!
//! | Module | Job |
//! |---|---|
//! | `render` | `POST /page/render`, and its limits |
//! | `source` | Rewrites what models write into CommonMark that keeps its meaning |
//! | `markdown` | Turns that into HTML |
//! | `math`, `highlight` | LaTeX to MathML, and code to spans with classes |

mod highlight;
mod markdown;
mod math;
mod render;
mod source;

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::routing::{get, post};

use crate::server::Server;

/// The page may run only its own scripts and talk only to this server, whatever a model writes into it. MathML and
/// tables are aligned by `style` attributes, and attached images are data URLs.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; \
                      img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'";

const CSS: &str = "text/css; charset=utf-8";
const JAVASCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! web_file {
    ($name:literal, $content_type:expr) => {
        (concat!("/page/", $name), $content_type, include_str!(concat!("web/", $name)))
    };
}

/// The path, content type and text of each file.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("web/index.html")),
    web_file!("icon.svg", "image/svg+xml"),
    web_file!("style.css", CSS),
    web_file!("markdown.css", CSS),
    web_file!("answer.js", JAVASCRIPT),
    web_file!("api.js", JAVASCRIPT),
    web_file!("chat.js", JAVASCRIPT),
    web_file!("composer.js", JAVASCRIPT),
    web_file!("connection.js", JAVASCRIPT),
    web_file!("conversation.js", JAVASCRIPT),
    web_file!("dom.js", JAVASCRIPT),
    web_file!("images.js", JAVASCRIPT),
    web_file!("markdown.js", JAVASCRIPT),
    web_file!("message.js", JAVASCRIPT),
    web_file!("patch.js", JAVASCRIPT),
    web_file!("prompt.js", JAVASCRIPT),
    web_file!("settings.js", JAVASCRIPT),
    web_file!("sidebar.js", JAVASCRIPT),
    web_file!("storage.js", JAVASCRIPT),
    web_file!("transcript.js", JAVASCRIPT),
];

pub(crate) fn routes() -> Router<Arc<Server>> {
    let mut routes = Router::new().route("/page/render", post(render::handle));
    for &(path, content_type, text) in FILES {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            // After an upgrade, a browser must not mix the modules of two versions.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        routes = routes.route(path, get((headers, text)));
    }
    routes
}

pub(crate) fn is_file(path: &str) -> bool {
    FILES.iter().any(|&(file, ..)| file == path)
}

/// Whether the page asks for this path so often that only failures are worth logging and counting.
pub(crate) fn is_routine(path: &str) -> bool {
    path.starts_with("/page/")
}
