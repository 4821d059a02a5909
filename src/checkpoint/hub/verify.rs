//! Whether a file is the one that the hub listed.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::client::Listing;
use crate::checkpoint::cache::is_hex;

/// The hub names a large file by its SHA-256, and a small one by its Git object id. With any other name, only the
/// size is checked.
pub fn is_intact(path: &Path, Listing { etag, size: listed, .. }: &Listing) -> bool {
    let check = || -> io::Result<bool> {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        if listed.is_some_and(|listed| listed != size) {
            return Ok(false);
        }
        let hash = match etag {
            _ if is_hex(etag, 64) => digest(&SHA256, file)?,
            _ if is_hex(etag, 40) => {
                digest(&SHA1_FOR_LEGACY_USE_ONLY, format!("blob {size}\0").as_bytes().chain(file))?
            }
            _ => return Ok(true),
        };
        Ok(hash.eq_ignore_ascii_case(etag))
    };
    check().unwrap_or(false)
}

fn digest(algorithm: &'static Algorithm, mut bytes: impl Read) -> io::Result<String> {
    let (mut digest, mut buffer) = (Context::new(algorithm), vec![0; 1 << 18]);
    while let count @ 1.. = bytes.read(&mut buffer)? {
        digest.update(&buffer[..count]);
    }
    Ok(digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
