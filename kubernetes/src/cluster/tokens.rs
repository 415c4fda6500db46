//! Admits pods by their service-account tokens, each to its own namespace.

use super::Cluster;
use crate::cache::Cache;
use crate::{AUDIENCE, Json};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::Duration;
use trainmeter_collector::access::{Authenticator, Caller};

const REVIEW_LIFETIME: Duration = Duration::from_secs(60);
const LONGEST_TOKEN_BYTES: usize = 8 << 10;

pub struct TokenReview {
    cluster: Arc<Cluster>,
    reviews: Cache<Option<Caller>>,
}

impl TokenReview {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster, reviews: Cache::new(REVIEW_LIFETIME) }
    }
}

/// A token for the API server itself is not one for us.
fn caller(status: &Value) -> Option<Caller> {
    let is_for_us = status["authenticated"] == true && status["audiences"].items().contains(&AUDIENCE.into());
    let (namespace, _) =
        status["user"]["username"].text().strip_prefix("system:serviceaccount:")?.split_once(':')?;
    is_for_us.then(|| Caller { namespace: Some(namespace.into()) })
}

#[tonic::async_trait]
impl Authenticator for TokenReview {
    async fn identify(&self, token: &str) -> Result<Option<Caller>> {
        if token.split('.').count() != 3 || token.len() > LONGEST_TOKEN_BYTES {
            return Ok(None);
        }
        let ask = async {
            let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": token, "audiences": [AUDIENCE]}});
            let answer = self.cluster.create("/apis/authentication.k8s.io/v1/tokenreviews", &review).await;
            Ok(caller(&answer.context("cannot have the token reviewed")?["status"]))
        };
        self.reviews.get(token.into(), ask).await
    }
}
