//! Counts the HTTP requests to cloud stores, retries included, since those are what a cloud bills.

use std::sync::LazyLock;

use async_trait::async_trait;
use http::header::CONTENT_LENGTH;
use object_store::ClientOptions;
use object_store::client::{HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::time::Instant;

type Labels<const N: usize> = [(&'static str, String); N];

/// For the whole process.
static REQUESTS: LazyLock<Family<Labels<2>, Counter>> = LazyLock::new(Family::default);
static SECONDS: LazyLock<Family<Labels<1>, Histogram>> =
    LazyLock::new(|| Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 16))));
static SENT_BYTES: LazyLock<Counter> = LazyLock::new(Counter::default);
static RECEIVED_BYTES: LazyLock<Counter> = LazyLock::new(Counter::default);

pub(super) fn register_metrics(registry: &mut Registry) {
    registry.register("requests", "HTTP requests to cloud stores", REQUESTS.clone());
    registry.register("request_seconds", "Time until a cloud store's reply begins", SECONDS.clone());
    registry.register("sent_bytes", "The bodies of requests to cloud stores", SENT_BYTES.clone());
    registry.register("received_bytes", "The bodies of their replies to GET", RECEIVED_BYTES.clone());
}

#[derive(Debug)]
pub(super) struct Counted<T>(pub T);

impl<T: HttpConnector> HttpConnector for Counted<T> {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Counted(self.0.connect(options)?)))
    }
}

#[async_trait]
impl HttpService for Counted<HttpClient> {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (method, started) = (request.method().to_string(), Instant::now());
        SENT_BYTES.inc_by(request.body().content_length() as u64);
        let response = self.0.execute(request).await;
        SECONDS.get_or_create(&[("method", method.clone())]).observe(started.elapsed().as_secs_f64());
        let reply = response.as_ref().ok().filter(|_| method == "GET");
        let length = reply.and_then(|reply| reply.headers().get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok());
        RECEIVED_BYTES.inc_by(length.unwrap_or(0));
        let status = response.as_ref().map_or("none".into(), |response| response.status().as_str().to_owned());
        REQUESTS.get_or_create(&[("method", method), ("status", status)]).inc();
        response
    }
}
