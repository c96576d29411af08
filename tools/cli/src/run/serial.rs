//! The guest's serial console: to standard output, to a short history, and to whoever attaches.

use std::collections::VecDeque;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use memchr::memmem::rfind;
use rustix::net::{SendFlags, send};

use crate::terminal;

const HISTORY: usize = 64 << 10;
/// How long the last output may take to reach a slow reader.
const DRAIN: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Shared {
    history: VecDeque<u8>,
    /// How many of the history's last bytes are from this boot.
    since_boot: usize,
    attached: Vec<Arc<UnixStream>>,
}

pub struct Serial {
    shared: Arc<Mutex<Shared>>,
    pub input: Arc<PipeWriter>,
    closed: mpsc::Receiver<()>,
}

impl Serial {
    pub fn start(
        output: PipeReader,
        input: PipeWriter,
        listener: UnixListener,
        is_printed: bool,
    ) -> Self {
        let (open, closed) = mpsc::channel();
        let serial = Self {
            shared: Arc::default(),
            input: Arc::new(input),
            closed,
        };
        let shared = serial.shared.clone();
        thread::spawn(move || {
            let _open = open;
            distribute(output, &shared, is_printed);
        });
        let (shared, input) = (serial.shared.clone(), serial.input.clone());
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let (shared, input) = (shared.clone(), input.clone());
                thread::spawn(move || attach(Arc::new(client), &shared, &input));
            }
        });
        serial
    }

    /// Waits for the rest of the output of a VMM that has ended.
    pub fn drain(&self) {
        let _ = self.closed.recv_timeout(DRAIN);
    }

    /// Whether a kernel's last words before a reset were a panic. Then starts on the next boot.
    pub fn boot_ended_in_panic(&self) -> bool {
        let mut shared = self.shared.lock().unwrap();
        let start = shared
            .history
            .len()
            .saturating_sub(std::mem::take(&mut shared.since_boot));
        let boot = &shared.history.make_contiguous()[start..];
        rfind(boot, b"Kernel panic - not syncing") > rfind(boot, b"reboot: Restarting system")
    }

    pub fn last_lines(&self, count: usize) -> String {
        let mut shared = self.shared.lock().unwrap();
        let text = String::from_utf8_lossy(shared.history.make_contiguous());
        let lines: Vec<_> = text
            .lines()
            .map(str::trim_end)
            .filter(|line| !line.is_empty())
            .collect();
        let last = &lines[lines.len().saturating_sub(count)..];
        last.iter()
            .map(|line| format!("\n  | {}", terminal::printable(line)))
            .collect()
    }
}

fn distribute(mut output: PipeReader, shared: &Mutex<Shared>, mut is_printed: bool) {
    let mut buffer = [0; 4096];
    loop {
        let bytes = match output.read(&mut buffer) {
            Ok(count @ 1..) => &buffer[..count],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            _ => return,
        };
        let mut shared = shared.lock().unwrap();
        let excess = (shared.history.len() + bytes.len()).saturating_sub(HISTORY);
        shared.history.drain(..excess);
        shared.history.extend(bytes);
        shared.since_boot = shared.since_boot.saturating_add(bytes.len());
        for client in &shared.attached {
            // One that does not keep up loses output, as on a real serial line.
            let _ = send(client, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
        drop(shared);
        // The VM does not depend on anyone reading its console.
        is_printed = is_printed && terminal::print(bytes).is_ok();
    }
}

fn attach(
    client: Arc<UnixStream>,
    shared: &Mutex<Shared>,
    mut input: &PipeWriter,
) -> io::Result<()> {
    {
        let mut shared = shared.lock().unwrap();
        let length = (shared.history.len() as u32).to_be_bytes();
        // A new socket has room for all of this.
        (&*client).write_all(&[&length, &*shared.history.make_contiguous()].concat())?;
        shared.attached.push(client.clone());
    }
    let mut keys = [0; 1024];
    while let Ok(count @ 1..) = (&*client).read(&mut keys) {
        if input.write_all(&keys[..count]).is_err() {
            break;
        }
    }
    shared
        .lock()
        .unwrap()
        .attached
        .retain(|other| !Arc::ptr_eq(other, &client));
    Ok(())
}
