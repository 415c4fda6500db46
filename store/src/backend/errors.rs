//! A store's errors in plain words, and which of them may pass.

use anyhow::anyhow;
use http::StatusCode;
use object_store::Error;
use object_store::client::HttpError;
use rustls::CertificateError;
use rustls::Error::InvalidCertificate;
use std::io::{self, ErrorKind};
use trainmeter_model::errors::{cause, causes};

/// A file's content is not what it should be.
#[derive(Debug, thiserror::Error)]
#[error("it changed while it was read")]
pub struct Altered;

/// A server that is busy, broken or out of reach.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Outage(pub String);

/// The store works, but keeps this one file from us.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Withheld(String);

/// A server's answer that is an error.
#[derive(Debug, thiserror::Error)]
#[error("the server answered {status}")]
pub struct HttpRefusal {
    status: StatusCode,
    body: Option<ErrorBody>,
}

/// The XML in which a bucket's server explains an error.
#[derive(Debug, serde::Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorBody {
    code: String,
    message: String,
}

impl ErrorBody {
    /// It may be wrapped, as STS does, or be quoted in one of object_store's messages.
    fn within(text: &str) -> Option<Self> {
        quick_xml::de::from_str(&text[text.find("<Error>")?..]).ok()
    }
}

impl HttpRefusal {
    pub fn new(status: StatusCode, body: &str) -> Self {
        Self { status, body: ErrorBody::within(body) }
    }

    pub fn may_pass(&self) -> bool {
        matches!(self.status.as_u16(), 408 | 429 | 500 | 502..)
    }

    fn is_about_one_file(&self) -> bool {
        self.body.as_ref().is_some_and(|ErrorBody { code, .. }| {
            ["AccessDenied", "InvalidObjectState", "BlobArchived"].contains(&&**code)
                || code.starts_with("KMS")
        })
    }
}

/// Whether the same request may work later, with nothing changed on our side.
pub fn may_pass(error: &anyhow::Error) -> bool {
    use ErrorKind::{Interrupted, ResourceBusy, StaleNetworkFileHandle, TimedOut};
    let is_passing = |cause: &io::Error| {
        matches!(cause.kind(), Interrupted | ResourceBusy | StaleNetworkFileHandle | TimedOut)
            // What a soft NFS mount says while its server is away.
            || cause.raw_os_error() == Some(nix::libc::EIO)
    };
    error.is::<Outage>() || is_full(error) || error.downcast_ref().is_some_and(is_passing)
}

pub fn is_full(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

/// object_store's errors repeat themselves at each level and bury the cause.
pub fn plainly(error: Error) -> anyhow::Error {
    let (refusal, tls) = (cause::<HttpRefusal>(&error), cause::<rustls::Error>(&error));
    let (whole, root) = (error.to_string(), causes(&error).last().map_or(String::new(), ToString::to_string));
    let quoted = ErrorBody::within(&whole);
    let address = whole.split(' ').find_map(|word| url::Url::parse(word).ok().filter(url::Url::has_host));
    let advice = match tls {
        Some(InvalidCertificate(CertificateError::UnknownIssuer)) => {
            "; for S3, AWS_CA_BUNDLE names a private authority, and otherwise SSL_CERT_FILE does"
        }
        _ => "",
    };
    let message = match (refusal.and_then(|refusal| refusal.body.as_ref()).or(quoted.as_ref()), address) {
        (Some(ErrorBody { code, message }), _) => format!("{code}: {}", message.lines().next().unwrap_or("")),
        (None, Some(url)) => format!("{}: {root}{advice}", url.origin().ascii_serialization()),
        (None, None) => root,
    };
    let is_unreached = cause::<HttpError>(&error).is_some() || cause::<Outage>(&error).is_some();
    match refusal {
        Some(refusal) if refusal.may_pass() => Outage(message).into(),
        Some(refusal) if refusal.is_about_one_file() => Withheld(message).into(),
        None if is_unreached && !matches!(tls, Some(InvalidCertificate(_))) => Outage(message).into(),
        _ => anyhow!(message),
    }
}

pub fn io_error_kind(error: &Error) -> Option<ErrorKind> {
    cause(error).map(io::Error::kind)
}

pub fn is_absent(error: &Error) -> bool {
    matches!(error, Error::NotFound { .. })
        || io_error_kind(error).is_some_and(|kind| super::directory::is_absent(&kind.into()))
}
