//! Where a store is: a path, `file://`, or a bucket such as `s3://bucket/prefix`.

use object_store::path::Path as Key;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use super::buckets::{SCHEMES, Scheme};

#[derive(Debug, Clone)]
pub enum Location {
    Directory(PathBuf),
    Bucket { scheme: &'static Scheme, bucket: String, prefix: Key },
}

impl Location {
    /// The same place, whatever the working directory becomes.
    pub fn absolute(&self) -> Self {
        match self {
            Self::Directory(path) => {
                Self::Directory(std::path::absolute(path).unwrap_or_else(|_| path.clone()))
            }
            remote => remote.clone(),
        }
    }

    /// With links and `..` followed, so that two names of one place compare equal.
    pub fn resolved(&self) -> Self {
        match self {
            Self::Directory(path) => path.canonicalize().map_or_else(|_| self.absolute(), Self::Directory),
            remote => remote.clone(),
        }
    }
}

impl FromStr for Location {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = |scheme: &Scheme| format!("{}://BUCKET/PREFIX", scheme.name);
        let named = text
            .split_once(':')
            .and_then(|(name, _)| SCHEMES.iter().find(|scheme| scheme.name.eq_ignore_ascii_case(name)));
        let Some((name, rest)) = text.split_once("://") else {
            if let Some(scheme) = named {
                return Err(format!("expected {}", form(scheme)));
            }
            // The shell leaves `--store=~/runs` as it is.
            return match (text.strip_prefix("~/"), std::env::home_dir()) {
                _ if text.is_empty() => Err("a store cannot be an empty path".into()),

                (Some(below), Some(home)) => Ok(Self::Directory(home.join(below))),
                _ => Ok(Self::Directory(text.into())),
            };
        };
        match named {
            None if name.eq_ignore_ascii_case("file") => {
                let path = url::Url::parse(text).ok().and_then(|url| url.to_file_path().ok());
                path.map(Self::Directory).ok_or_else(|| "expected file:///ABSOLUTE/PATH".into())
            }
            Some(scheme) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                if bucket.is_empty()
                    || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
                {
                    return Err(format!("expected {}; {}", form(scheme), scheme.settings_hint));
                }
                let prefix = Key::parse(prefix.trim_matches('/')).map_err(|error| error.to_string())?;
                let bucket = bucket.to_owned();
                Ok(Self::Bucket { scheme, bucket, prefix })
            }
            None => Err(format!(
                "a store is a path, file:///PATH or {}",
                Vec::from_iter(SCHEMES.iter().map(form)).join(" or ")
            )),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(path) => write!(formatter, "{}", path.display()),
            Self::Bucket { scheme, bucket, prefix } => {
                formatter.write_str(format!("{}://{bucket}/{prefix}", scheme.name).trim_end_matches('/'))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_three_forms_and_nothing_else() {
        let read = |text: &str| text.parse::<Location>().map(|location| location.to_string());
        assert_eq!(read("my runs").as_deref(), Ok("my runs"));
        assert_eq!(read("file:///mnt/my%20runs").as_deref(), Ok("/mnt/my runs"));
        assert_eq!(read("s3://bucket/a/b/").as_deref(), Ok("s3://bucket/a/b"));
        for wrong in ["", "ftp://b", "s3://", "s3:/b", "s3://k:s@b", "s3://b/../x", "file://relative/x"] {
            assert!(read(wrong).is_err(), "{wrong}");
        }
    }
}
