//! Reads the entries of a layer.
//!
//! The `tar` crate decodes each header. Its reader of whole archives is not used: it takes
//! extended headers of any size into memory, and cuts a binary attribute at a newline.

use std::collections::BTreeMap;
use std::io::{self, Read, Take};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use tar::{EntryType, Header};

use crate::tree::{Contents, Metadata};

const RECORD_LEN: u64 = 512;
/// For all the extended headers of one entry.
const MAX_EXTENSION_LEN: u64 = 1 << 20;
const XATTR_PREFIX: &[u8] = b"SCHILY.xattr.";

/// One member of a layer.
pub struct Entry {
    pub path: Vec<u8>,
    pub metadata: Metadata,
    pub kind: EntryKind,
}

/// What an [`Entry`] makes.
pub enum EntryKind {
    /// Its contents are read from the [`LayerReader`].
    File {
        size: u64,
    },
    HardLink(Vec<u8>),
    Other(Contents),
}

/// The records of PAX headers, by key. GNU's long names are put under the same keys.
type Extensions = BTreeMap<Vec<u8>, Vec<u8>>;

/// A tar archive. As a reader, it gives the contents of the latest entry.
pub struct LayerReader<R> {
    archive: Take<R>,
    padding: u64,
}

impl<R: Read> LayerReader<R> {
    pub fn new(archive: R) -> Self {
        Self {
            archive: archive.take(0),
            padding: 0,
        }
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let (mut extensions, mut extension_len) = (Extensions::new(), 0u64);
        while let Some(header) = self.next_header()? {
            let kind = header.entry_type();
            let key: Option<&[u8]> = match kind {
                EntryType::GNULongName => Some(b"path"),
                EntryType::GNULongLink => Some(b"linkpath"),
                EntryType::XHeader | EntryType::XGlobalHeader => None,
                _ => return self.entry(&header, extensions).map(Some),
            };
            let size = header.entry_size()?;
            extension_len = extension_len.saturating_add(size);
            ensure!(
                extension_len <= MAX_EXTENSION_LEN,
                "an entry has more than 1 MiB of extended headers"
            );
            self.expect_data(size);
            let mut data = vec![0; size as usize];
            self.read_exact(&mut data)?;
            if let Some(key) = key {
                data.pop_if(|last| *last == 0);
                extensions.insert(key.into(), data);
            } else if kind == EntryType::XHeader {
                parse_pax(&data, &mut extensions).context("a PAX header is malformed")?;
            }
        }
        // Extended headers describe an entry that must follow them.
        ensure!(extensions.is_empty(), "the archive is cut short");
        Ok(None)
    }

    fn expect_data(&mut self, size: u64) {
        self.archive.set_limit(size);
        self.padding = size.wrapping_neg() % RECORD_LEN;
    }

    fn next_header(&mut self) -> Result<Option<Header>> {
        io::copy(&mut self.archive, &mut io::sink())?;
        ensure!(self.archive.limit() == 0, "the archive is cut short");
        self.archive.set_limit(self.padding + RECORD_LEN);
        let mut bytes = Vec::new();
        self.archive.read_to_end(&mut bytes)?;
        let record = bytes.get(self.padding as usize..).unwrap_or_default();
        // Some builders leave out the zeroes that should end an archive.
        if record.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        ensure!(self.archive.limit() == 0, "the archive is cut short");
        let header = Header::from_byte_slice(record).clone();
        let mut expected = header.clone();
        expected.set_cksum();
        ensure!(
            header.cksum().ok() == expected.cksum().ok(),
            "it is not a tar archive, or is damaged"
        );
        Ok(Some(header))
    }

    fn entry(&mut self, header: &Header, mut extensions: Extensions) -> Result<Entry> {
        let path = extensions.remove(&b"path"[..]);
        let path = path.unwrap_or_else(|| header.path_bytes().into());
        let described = describe(header, &path, extensions);
        let (metadata, kind) = described
            .with_context(|| format!("cannot add {:?}", String::from_utf8_lossy(&path)))?;
        // As in Go, whose reader defines the format in practice, only a file has data.
        self.expect_data(match kind {
            EntryKind::File { size } => size,
            _ => 0,
        });
        Ok(Entry {
            path,
            metadata,
            kind,
        })
    }
}

impl<R: Read> Read for LayerReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.archive.read(buffer)
    }
}

fn describe(header: &Header, path: &[u8], extensions: Extensions) -> Result<(Metadata, EntryKind)> {
    // A field that is left blank means 0.
    let number =
        |key: &str, field: io::Result<u64>| pax_number(&extensions, key, field.unwrap_or(0));
    let id = |key, field| u32::try_from(number(key, field)?).context("its owner is out of range");
    let target = || {
        let long = extensions.get(&b"linkpath"[..]).cloned();
        long.or_else(|| header.link_name_bytes().map(Into::into))
            .context("it is a link to nothing")
    };
    let device = |is_block| -> Result<_> {
        Ok(EntryKind::Other(Contents::Device {
            is_block,
            major: header.device_major()?.unwrap_or(0),
            minor: header.device_minor()?.unwrap_or(0),
        }))
    };
    let is_sparse = extensions.keys().any(|key| key.starts_with(b"GNU.sparse."));
    let kind = match header.entry_type() {
        kind if is_sparse || kind == EntryType::GNUSparse => {
            bail!("it is one of GNU tar's sparse files, which OCI layers should not hold")
        }
        EntryType::Directory => EntryKind::Other(Contents::folder()),
        EntryType::Regular if path.ends_with(b"/") => EntryKind::Other(Contents::folder()),
        EntryType::Regular | EntryType::Continuous => EntryKind::File {
            size: number("size", header.entry_size())?,
        },
        EntryType::Link => EntryKind::HardLink(target()?),
        EntryType::Symlink => EntryKind::Other(Contents::Symlink(target()?)),
        EntryType::Char => device(false)?,
        EntryType::Block => device(true)?,
        EntryType::Fifo => EntryKind::Other(Contents::Fifo),
        other => bail!("its type {:?} is unknown", other.as_byte() as char),
    };
    let xattrs = extensions
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(XATTR_PREFIX)?.to_vec(), value.clone())));
    let metadata = Metadata {
        permissions: (header.mode().unwrap_or(0) & 0o7777) as u16,
        uid: id("uid", header.uid())?,
        gid: id("gid", header.gid())?,
        // GNU tar writes a time before 1970 in two's complement.
        modified: pax_number(&extensions, "mtime", header.mtime().unwrap_or(0) as i64)?,
        xattrs: xattrs.collect(),
    };
    Ok((metadata, kind))
}

/// The whole part of a number that overrides a field of the header, or else that field.
fn pax_number<T: FromStr>(extensions: &Extensions, key: &str, field: T) -> Result<T> {
    let Some(text) = extensions.get(key.as_bytes()) else {
        return Ok(field);
    };
    (String::from_utf8_lossy(text).split('.').next())
        .and_then(|whole| whole.parse().ok())
        .with_context(|| format!("its {key} is not a number"))
}

/// Each record is `LENGTH KEY=VALUE\n`, and its length counts all of that.
fn parse_pax(mut data: &[u8], extensions: &mut Extensions) -> Option<()> {
    while !data.is_empty() {
        let space = data.iter().position(|&byte| byte == b' ')?;
        let length = str::from_utf8(&data[..space]).ok()?.parse().ok()?;
        let (record, rest) = data.split_at_checked(length)?;
        let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = record.iter().position(|&byte| byte == b'=')?;
        extensions.insert(record[..equals].into(), record[equals + 1..].into());
        data = rest;
    }
    Some(())
}
