//! Whole files and folders as frames, without the cost of base64 and of a round trip for each piece.

use std::fs::{self, File};
use std::io::{self, BufRead, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;

use archive::{PendingFile, Unpacker};
use protocol::command::{Download, DownloadArchive, Empty, FileFacts, Upload, UploadArchive};
use protocol::frame::{self, Frame, MAX_PAYLOAD};
use rustix::io::Errno;

use super::StreamHandler;
use crate::connection::{Connection, SharedWriter};
use crate::error::{Context, Result};

const PERMISSION_BITS: u32 = 0o7777;
const DEFAULT_MODE: u32 = 0o644;

pub fn download(Download { path }: Download) -> Result<(FileFacts, StreamHandler)> {
    let action = format!("read {path:?}");
    let file = archive::open_file(path.as_ref(), File::options().read(true)).context(&action)?;
    let mode = file.metadata().context(&action)?.mode() & PERMISSION_BITS;
    let stream: StreamHandler = Box::new(move |_, connection| {
        loop {
            match frame::read_payload(&file).context(&action) {
                Ok(Some(bytes)) => connection.writer.send(Frame::Output(bytes))?,
                Ok(None) => return finish(connection, Ok(())),
                Err(error) => return finish(connection, Err(error)),
            }
        }
    });
    Ok((FileFacts { mode }, stream))
}

pub fn download_archive(
    DownloadArchive { path }: DownloadArchive,
) -> Result<(Empty, StreamHandler)> {
    let action = format!("read {path:?}");
    let metadata = fs::metadata(&path).context(&action)?;
    if !metadata.is_file() && !metadata.is_dir() {
        return Err(Errno::OPNOTSUPP).context(format!("archive the special file {path:?}"));
    }
    let stream: StreamHandler = Box::new(move |_, connection| {
        let frames = BufWriter::with_capacity(MAX_PAYLOAD, OutputFrames(&connection.writer));
        let packed = archive::pack(path.as_ref(), archive::base_name(&path).as_ref(), frames);
        finish(connection, packed.map(drop).context(&action))
    });
    Ok((Empty {}, stream))
}

pub fn upload(Upload { path, mode }: Upload) -> Result<(Empty, StreamHandler)> {
    let action = format!("write {path:?}");
    let mode = mode.unwrap_or(DEFAULT_MODE);
    let mut file = PendingFile::following_links(path.as_ref(), mode).context(&action)?;
    let stream: StreamHandler = Box::new(move |_, connection| {
        let written = archive::copy(InputFrames::new(&mut connection.reader), &mut file)
            .and_then(|_| file.sync())
            .and_then(move |()| file.commit());
        finish(connection, written.context(&action))
    });
    Ok((Empty {}, stream))
}

pub fn upload_archive(UploadArchive { path }: UploadArchive) -> Result<(Empty, StreamHandler)> {
    let stream: StreamHandler = Box::new(move |_, connection| {
        let mut unpacker = Unpacker::trusting(path.as_ref());
        let unpacked = unpacker
            .unpack(InputFrames::new(&mut connection.reader))
            .and_then(|()| unpacker.finish())
            // One flush for the whole file system costs far less than one for each file.
            .and_then(|_| Ok(rustix::fs::syncfs(File::open(&path)?)?));
        finish(connection, unpacked.context(format!("write in {path:?}")))
    });
    Ok((Empty {}, stream))
}

/// Sends `Done` or `Failed`, and lets the host close first so that it is sure to get the frame.
fn finish(connection: &mut Connection, outcome: Result<()>) -> io::Result<()> {
    let last = outcome.map_or_else(|error| Frame::Failed(error.to_string()), |()| Frame::Done);
    connection.writer.send(last)?;
    io::copy(&mut connection.reader, &mut io::sink()).map(drop)
}

/// Sends what is written to it as `Output` frames.
struct OutputFrames<'a>(&'a SharedWriter);

impl Write for OutputFrames<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let payload = &bytes[..bytes.len().min(MAX_PAYLOAD)];
        if !payload.is_empty() {
            self.0.send(Frame::Output(payload.into()))?;
        }
        Ok(payload.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads the payloads of `Input` frames. A connection that closes before `EndOfInput` is an error.
struct InputFrames<R> {
    connection: R,
    payload: io::Cursor<Vec<u8>>,
    has_ended: bool,
}

impl<R> InputFrames<R> {
    fn new(connection: R) -> Self {
        Self {
            connection,
            payload: io::Cursor::default(),
            has_ended: false,
        }
    }
}

impl<R: Read> Read for InputFrames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.has_ended && self.payload.fill_buf()?.is_empty() {
            match Frame::read_from(&mut self.connection)? {
                Frame::Input(bytes) => self.payload = io::Cursor::new(bytes),
                Frame::EndOfInput => self.has_ended = true,
                _ => return Err(ErrorKind::InvalidData.into()),
            }
        }
        self.payload.read(buffer)
    }
}
