//! Standard input and output, without buffers.

use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// A standard stream. It blocks even if the parent process has made the descriptor non-blocking, as
/// Node.js does.
#[derive(Clone, Copy)]
pub struct StdStream(BorrowedFd<'static>);

pub const STDIN: StdStream = StdStream(rustix::stdio::stdin());
pub const STDOUT: StdStream = StdStream(rustix::stdio::stdout());
pub const STDERR: StdStream = StdStream(rustix::stdio::stderr());

impl StdStream {
    /// Writes all of `bytes`. Unlike `print!`, this does not panic if the reader has gone.
    pub fn put(mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.write_all(bytes.as_ref())
    }

    fn retry_until_ready(
        self,
        wanted: PollFlags,
        mut transfer: impl FnMut() -> Result<usize, Errno>,
    ) -> io::Result<usize> {
        loop {
            match transfer() {
                Err(Errno::AGAIN | Errno::INTR) => {
                    let _ = poll(&mut [PollFd::new(&self.0, wanted)], None);
                }
                result => return Ok(result?),
            }
        }
    }
}

impl Read for StdStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry_until_ready(PollFlags::IN, || rustix::io::read(self.0, &mut *buffer))
    }
}

impl Write for StdStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry_until_ready(PollFlags::OUT, || rustix::io::write(self.0, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
