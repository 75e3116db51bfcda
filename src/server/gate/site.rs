//! Keeps the pages of other sites from using a node without keys through its user's browser.
//!
//! Such a page can send requests to loopback, which the browser marks as coming from elsewhere. Or it
//! can point its own host name at the node, and then the request is addressed to that name.

use std::net::IpAddr;

use http::header::{HOST, ORIGIN};
use http::uri::Authority;
use http::{Method, Request};
use tonic::Status;

pub(super) fn check<B>(request: &Request<B>, is_grpc: bool, allowed_hosts: &[String]) -> Result<(), Status> {
    let header = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    let origin = header(ORIGIN.as_str());
    // A browser gives every POST an origin, so gRPC clients may call the node by any name.
    if is_grpc && request.method() == Method::POST && origin.is_none() {
        return Ok(());
    }
    let addressed = request.uri().authority().map(Authority::as_str).or(header(HOST.as_str())).unwrap_or_default();
    let authority = addressed.parse::<Authority>().ok();
    let host = authority.as_ref().map_or("", Authority::host);
    let is_allowed = |name: &str| name.eq_ignore_ascii_case(host);
    let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if !is_address && !is_allowed("localhost") && !allowed_hosts.iter().any(|name| is_allowed(name)) {
        return Err(Status::permission_denied(format!(
            "a node without API keys does not answer to the name '{host}'; use its IP address, or start it with --allow-host"
        )));
    }
    let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, from)| from.eq_ignore_ascii_case(addressed));
    if !origin.is_none_or(is_own) || !matches!(header("sec-fetch-site"), None | Some("same-origin" | "none")) {
        return Err(Status::permission_denied(
            "a node without API keys takes no requests from the pages of other sites",
        ));
    }
    Ok(())
}
