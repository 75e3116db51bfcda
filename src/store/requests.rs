//! Counts the HTTP requests to cloud stores, retries included, since those are what a cloud bills.

use std::sync::LazyLock;

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::client::{HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

type Labels = [(&'static str, String); 2];

/// By method and status, for the whole process.
pub static REQUESTS: LazyLock<Family<Labels, Counter>> = LazyLock::new(Family::default);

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
        let method = request.method().to_string();
        let response = self.0.execute(request).await;
        let status = response.as_ref().map_or("none".into(), |response| response.status().as_str().to_owned());
        REQUESTS.get_or_create(&[("method", method), ("status", status)]).inc();
        response
    }
}
