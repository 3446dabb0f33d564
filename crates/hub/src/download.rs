//! Downloads one file into the cache, with resumption and retries. It gets its final name once its hash is verified.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};
use packwise_gguf::huge_pages;

use crate::cache::{RepoCache, make_parent};
use crate::client::{Client, header};
use crate::listing::Listing;
use crate::retry::Backoff;
use crate::{Error, Result};

/// Smaller files are downloaded with no message or progress bar.
const ANNOUNCED_BYTES: u64 = 10_000_000;
const BUFFER_BYTES: usize = 256 << 10;

/// Looks at as much of a file as has come. It returns whether that was enough to accept it, or else refuses the file.
pub(crate) type StartCheck<'a> = &'a dyn Fn(&Path) -> Result<bool>;

pub(crate) fn fetch(
    client: &Client,
    cache: &RepoCache,
    listing: &Listing,
    path: &str,
    progress: bool,
    check: Option<StartCheck>,
) -> Result<()> {
    let (commit, entry) = (&listing.commit, &listing.files[path]);
    let is_complete = |file: &Path| file.metadata().is_ok_and(|info| info.len() == entry.size);
    let in_snapshot = cache.snapshot(commit).join(path);
    if is_complete(&in_snapshot) {
        return Ok(());
    }
    let hash = entry.hash().ok_or_else(|| client.denied(403))?;
    let _lock = cache.lock_blob(hash, path)?;
    if is_complete(&in_snapshot) {
        return Ok(());
    }
    let blob = cache.blob(hash);
    if !is_complete(&blob) {
        let announced = entry.size >= ANNOUNCED_BYTES;
        if announced {
            tracing::info!("downloading {path} ({}) from {}", DecimalBytes(entry.size), client.repo);
        }
        let bar = if announced && progress { progress_bar(entry.size) } else { ProgressBar::hidden() };
        let mut partial = Partial::open(blob.with_extension("incomplete"), hash, entry.size)?;
        // Bytes from an earlier run are not judged before their hash is known, since they may be damaged.
        let check = check.filter(|_| partial.have == 0);
        Transfer { client, commit, path, bar, check, checked_bytes: 0 }.complete(&mut partial)?;
        partial.publish(&blob)?;
    }
    cache.link(hash, commit, path)
}

fn progress_bar(size: u64) -> ProgressBar {
    let template = "{wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";
    ProgressBar::new(size).with_style(ProgressStyle::with_template(template).expect("a valid template"))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The bytes that have come so far, on disk, and their running hash.
struct Partial<'a> {
    path: PathBuf,
    file: File,
    have: u64,
    size: u64,
    digest: Context,
    expected: &'a str,
}

impl<'a> Partial<'a> {
    fn open(path: PathBuf, expected: &'a str, size: u64) -> Result<Self> {
        make_parent(&path)?;
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.map_err(Error::io("create", &path))?;
        let mut partial = Self { path, file, have: 0, size, digest: Self::fresh_digest(expected, size), expected };
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = partial.file.read(&mut buffer).map_err(Error::io("read", &partial.path))? {
            partial.digest.update(&buffer[..count]);
            partial.have += count as u64;
        }
        Ok(partial)
    }

    fn fresh_digest(expected: &str, size: u64) -> Context {
        if expected.len() == 64 {
            return Context::new(&SHA256);
        }
        let mut git_object = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        git_object.update(format!("blob {size}\0").as_bytes());
        git_object
    }

    fn hash(&self) -> String {
        hex(self.digest.clone().finish().as_ref())
    }

    fn clear(&mut self) -> Result<()> {
        (self.have, self.digest) = (0, Self::fresh_digest(self.expected, self.size));
        self.file.set_len(0).and_then(|()| self.file.rewind()).map_err(Error::io("write", &self.path))
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(Error::io("write", &self.path))?;
        self.digest.update(bytes);
        self.have += bytes.len() as u64;
        Ok(())
    }

    fn publish(self, blob: &Path) -> Result<()> {
        self.file.sync_all().map_err(Error::io("write", &self.path))?;
        drop(self.file);
        fs::rename(&self.path, blob).map_err(Error::io("create", blob))
    }
}

struct Transfer<'a> {
    client: &'a Client<'a>,
    commit: &'a str,
    path: &'a str,
    bar: ProgressBar,
    /// `None` once it has accepted the file.
    check: Option<StartCheck<'a>>,
    checked_bytes: u64,
}

impl Transfer<'_> {
    fn complete(&mut self, partial: &mut Partial) -> Result<()> {
        let resumed = partial.have > 0;
        self.receive_with_retries(partial)?;
        let found = partial.hash();
        if found == partial.expected {
            return Ok(());
        }
        partial.clear()?;
        if resumed {
            // The bytes left by an earlier run may be the damaged ones, so start again.
            return self.complete(partial);
        }
        let _ = fs::remove_file(&partial.path);
        Err(Error::Hash { file: self.path.into(), expected: partial.expected.into(), found })
    }

    fn receive_with_retries(&mut self, partial: &mut Partial) -> Result<()> {
        let (mut furthest, mut backoff) = (partial.have, Backoff::default());
        while partial.have < partial.size {
            match self.receive(partial) {
                Err(error) if error.is_transient() && partial.have > furthest => {
                    (furthest, backoff) = (partial.have, Backoff::default());
                }
                Err(error) => backoff.wait(error)?,
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// One request, read to the file's stated size and no further.
    fn receive(&mut self, partial: &mut Partial) -> Result<()> {
        let response = self.client.file(self.commit, self.path, partial.have)?;
        let continues = format!("bytes {}-", partial.have);
        if !header(&response, "content-range").is_some_and(|range| range.starts_with(&continues)) {
            partial.clear()?;
        }
        self.bar.set_position(partial.have);
        self.bar.reset_eta();
        let mut body = self.bar.wrap_read(response.into_body().into_reader().take(partial.size - partial.have));
        let (page, mut buffer) = (huge_pages::BYTES as u64, Vec::new());
        while partial.have < partial.size {
            // Writing whole huge pages lets the page cache keep the file in huge pages.
            let outcome = body.by_ref().take(page - partial.have % page).read_to_end(&mut buffer);
            partial.append(&buffer)?;
            buffer.clear();
            let cause = match outcome {
                Ok(0) => "the server closed the connection".to_owned(),
                Ok(_) => {
                    self.check_start(partial)?;
                    continue;
                }
                Err(cause) => cause.to_string(),
            };
            return Err(Error::Interrupted { file: self.path.into(), have: partial.have, size: partial.size, cause });
        }
        Ok(())
    }

    /// Runs the check whenever the file has doubled in size, and discards a file that it refuses.
    fn check_start(&mut self, partial: &Partial) -> Result<()> {
        let is_due = partial.have >= 2 * self.checked_bytes && partial.have < partial.size;
        let Some(check) = self.check.filter(|_| is_due) else { return Ok(()) };
        self.checked_bytes = partial.have;
        let is_accepted = check(&partial.path).inspect_err(|_| {
            let _ = fs::remove_file(&partial.path);
        })?;
        if is_accepted {
            self.check = None;
        }
        Ok(())
    }
}
