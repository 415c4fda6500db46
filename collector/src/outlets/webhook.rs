//! Posts to a webhook. Its address is a credential, so no message or file has more of it than its host.

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use reqwest::header::CONTENT_TYPE;
use std::time::Duration;
use trainmeter_render::slack;
use url::Url;

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Webhook {
    url: Url,
    /// Where people reach the pages.
    pub pages: Option<Url>,
}

impl Webhook {
    pub fn new(url: &str, pages: Option<Url>) -> Result<Self> {
        let url = trainmeter_store::http_url(url.trim());
        let advice = "the webhook must be a URL such as https://hooks.slack.com/services/…; check --webhook or TRAINMETER_WEBHOOK_URL";
        Ok(Self { url: url.ok_or_else(|| anyhow!(advice))?, pages })
    }

    /// Each webhook has an outbox of its own, since several may share a store.
    pub(super) fn destination(&self) -> String {
        format!("webhook-{:.12}", trainmeter_store::sha256_of(self.url.as_str().as_bytes()))
    }

    pub(super) fn page_of(&self, id: &str) -> Option<String> {
        Some(format!("{}/runs/{id}", self.pages.as_ref()?.as_str().trim_end_matches('/')))
    }

    /// `key` is the same for each try of one message.
    pub(super) async fn post(&self, key: String, body: Bytes) -> Result<()> {
        let client = reqwest::Client::builder()
            .timeout(TIMEOUT)
            .redirect(reqwest::redirect::Policy::none())
            .build()?;
        let request = client
            .post(self.url.clone())
            .header(CONTENT_TYPE, "application/json")
            .header("idempotency-key", key);
        let response = request.body(body).send().await;
        let status = response
            .map_err(|error| {
                anyhow!("{self} cannot be reached: {}", anyhow::Error::from(error.without_url()).root_cause())
            })?
            .status();
        let advice = if status.is_server_error() || status == 429 {
            ""
        } else {
            "; check its address, and that it is not revoked"
        };
        ensure!(status.is_success(), "{self} answered {status}{advice}");
        Ok(())
    }

    /// Only a message shows that it works.
    pub async fn try_out(&self) -> Result<String> {
        let message = slack::text("This is a test by `trainmeter doctor`. Runs that fail will be told here.");
        self.post(trainmeter_store::random_word(12), message.to_string().into()).await?;
        Ok(format!("{self} has taken a test message"))
    }
}

impl std::fmt::Display for Webhook {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the webhook at {}", self.url.origin().ascii_serialization())
    }
}
