//! Gets records to a collector.
//!
//! The `spool` numbers them and writes `segment`s into an attempt's `folder`.
//! The `backlog` reads those, in the same process or under [`ship`], and the
//! `shipper` sends it over a [`Link`] until it is acknowledged.

mod backlog;
mod folder;
mod link;
mod segment;
mod ship;
mod shipper;
mod spool;
#[cfg(test)]
mod tests;

pub(crate) use folder::Folder;
pub use link::{CollectorUrl, Link, Pass};
pub use ship::{ShipOptions, ship};
pub(crate) use shipper::{Shipper, knock};
pub(crate) use spool::{Sharing, Spool};

/// The same few threads on a laptop as on a 192-core node.
pub(crate) fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.max_blocking_threads(4).enable_all().build()
}
