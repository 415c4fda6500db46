//! The services that keep a store in a bucket. Each is a file with a [`Scheme`].

mod aws_profile;
mod http;
mod scheme;

pub use scheme::{Client, Connect, Scheme};

trainmeter_model::registry! {
    pub static SCHEMES: [Scheme] = SCHEME of [
        s3,
        gcs,
        azure,
    ];
}
