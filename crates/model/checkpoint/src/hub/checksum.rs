//! Checks a file against its ETag, which on the hub is a hash of its contents.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use aws_lc_rs::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

/// Whether the file hashes to `etag`. A mirror's ETag that looks like no known hash matches any file.
pub(super) fn matches_etag(path: &Path, etag: &str) -> io::Result<bool> {
    let is_hash = |algorithm, prefix: &str| Ok(hash(algorithm, prefix, path)?.eq_ignore_ascii_case(etag));
    match etag.bytes().all(|digit| digit.is_ascii_hexdigit()).then_some(etag.len()) {
        // Git LFS names a large file by its SHA-256.
        Some(64) => is_hash(&SHA256, ""),
        // Git names a small file by the SHA-1 of a header and the contents. Some mirrors hash only the contents.
        Some(40) => Ok(is_hash(&SHA1, &format!("blob {}\0", path.metadata()?.len()))? || is_hash(&SHA1, "")?),
        _ => Ok(true),
    }
}

fn hash(algorithm: &'static Algorithm, prefix: &str, path: &Path) -> io::Result<String> {
    let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut context = Context::new(algorithm);
    context.update(prefix.as_bytes());
    while !file.fill_buf()?.is_empty() {
        context.update(file.buffer());
        file.consume(file.buffer().len());
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hashes are those that `sha256sum`, `git hash-object` and `sha1sum` print.
    #[test]
    fn each_kind_of_hash_matches_only_its_own_contents() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for etag in [
            "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03",
            "ce013625030ba8dba906f756967f9e9ca394464a",
            "f572d396fae9206628714fb2ce00f72e94f2258f",
        ] {
            for (contents, matches) in [("hello\n", true), ("hallo\n", false)] {
                std::fs::write(&file, contents).unwrap();
                assert_eq!(matches_etag(file.path(), etag).unwrap(), matches, "{etag}");
            }
        }
    }
}
