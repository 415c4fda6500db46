//! The way to a collector.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;
use tonic::transport::{Channel, Endpoint};
use url::Url;

const DEFAULT_PORT: u16 = 7447;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(20);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Link {
    pub channel: Channel,
    /// The collector or store, as messages name it.
    pub label: String,
    /// Over a network, not within this process.
    pub remote: bool,
}

#[derive(Clone)]
pub struct CollectorUrl(Box<Endpoint>);

impl CollectorUrl {
    /// Connects when first used. Call it within the runtime.
    pub fn link(&self) -> Link {
        let endpoint = (*self.0)
            .clone()
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(KEEPALIVE_INTERVAL)
            .keep_alive_timeout(KEEPALIVE_TIMEOUT)
            .keep_alive_while_idle(true);
        Link { channel: endpoint.connect_lazy(), label: format!("the collector at {self}"), remote: true }
    }
}

impl FromStr for CollectorUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = || format!("expected http://HOST:PORT, such as http://collector:{DEFAULT_PORT}");
        let address = match text.split_once("://") {
            None => text,
            Some(("http" | "grpc", address)) => address,
            Some(("https", _)) => return Err(format!("TLS is not supported; {}", expected())),
            Some(_) => return Err(expected()),
        };
        // Under a scheme with no default port, an explicit :80 is kept.
        let url = Url::parse(&format!("grpc://{address}")).map_err(|_| expected())?;
        let is_bare = url.username().is_empty() && url.password().is_none();
        let is_bare = is_bare && matches!(url.path(), "" | "/") && url.query().is_none();
        let host = url.host_str().filter(|_| is_bare).ok_or_else(expected)?;
        let url = format!("http://{host}:{}", url.port().unwrap_or(DEFAULT_PORT));
        let endpoint = Endpoint::from_shared(url).map_err(|_| expected())?;
        Ok(Self(Box::new(endpoint)))
    }
}

impl fmt::Display for CollectorUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0.uri().to_string().trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scheme_and_the_port_may_be_left_out() {
        let read = |text: &str| text.parse::<CollectorUrl>().map(|url| url.to_string());
        assert_eq!(read("collector").as_deref(), Ok("http://collector:7447"));
        assert_eq!(read("http://c:80/").as_deref(), Ok("http://c:80"));
        assert_eq!(read("[::1]:9").as_deref(), Ok("http://[::1]:9"));
        for wrong in ["", "s3://b", "http://", "a b", "http://u:p@c", "c:99999", "c/x"] {
            assert!(read(wrong).is_err(), "{wrong}");
        }
    }
}
