//! The guest's serial console: its output goes to a writer, to a short history, and to each client
//! that attaches.

use std::collections::VecDeque;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use memchr::memmem::rfind;
use rustix::net::{SendFlags, send};

use crate::text::sanitize;

const HISTORY_LEN: usize = 64 << 10;
/// How long the last output may take to reach a slow reader.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// What the console's threads share.
#[derive(Default)]
struct ConsoleState {
    history: VecDeque<u8>,
    /// How many of the history's last bytes are from this boot.
    since_boot: usize,
    attached: Vec<Arc<UnixStream>>,
}

/// The host's end of the guest's serial port.
pub struct SerialConsole {
    state: Arc<Mutex<ConsoleState>>,
    /// What is written here arrives in the guest.
    pub input: Arc<PipeWriter>,
    /// Disconnects when the VMM has closed its end and all the output has been passed on.
    closed: mpsc::Receiver<()>,
}

impl SerialConsole {
    /// Starts the threads that pass on the guest's `output`: to the history, to the clients of
    /// `listener`, and to `console`.
    pub fn start(
        output: PipeReader,
        input: PipeWriter,
        listener: UnixListener,
        console: Option<Box<dyn Write + Send>>,
    ) -> Self {
        let (open, closed) = mpsc::channel();
        let serial = Self {
            state: Arc::default(),
            input: Arc::new(input),
            closed,
        };
        let state = serial.state.clone();
        thread::spawn(move || {
            let _open = open;
            copy_output(output, &state, console);
        });
        let (state, input) = (serial.state.clone(), serial.input.clone());
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let (state, input) = (state.clone(), input.clone());
                thread::spawn(move || serve_client(Arc::new(client), &state, &input));
            }
        });
        serial
    }

    /// Waits for the rest of the output of a VMM that has ended.
    pub fn drain(&self) {
        let _ = self.closed.recv_timeout(DRAIN_TIMEOUT);
    }

    /// Whether the boot that has just ended in a reset printed a kernel panic, and no orderly
    /// restart after it. The next call looks only at output from now on.
    pub fn boot_ended_in_panic(&self) -> bool {
        let mut state = self.state.lock().unwrap();
        let start = state
            .history
            .len()
            .saturating_sub(std::mem::take(&mut state.since_boot));
        let boot = &state.history.make_contiguous()[start..];
        rfind(boot, b"Kernel panic - not syncing") > rfind(boot, b"reboot: Restarting system")
    }

    /// The last `count` lines, each indented on a new line, to be appended to an error message.
    pub fn last_lines(&self, count: usize) -> String {
        let mut state = self.state.lock().unwrap();
        let text = String::from_utf8_lossy(state.history.make_contiguous());
        let lines: Vec<_> = text
            .lines()
            .map(str::trim_end)
            .filter(|line| !line.is_empty())
            .collect();
        let last = &lines[lines.len().saturating_sub(count)..];
        last.iter()
            .map(|line| format!("\n  | {}", sanitize(line)))
            .collect()
    }
}

fn copy_output(
    mut output: PipeReader,
    state: &Mutex<ConsoleState>,
    mut console: Option<Box<dyn Write + Send>>,
) {
    let mut buffer = [0; 4096];
    loop {
        let bytes = match output.read(&mut buffer) {
            Ok(count @ 1..) => &buffer[..count],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            _ => return,
        };
        let mut state = state.lock().unwrap();
        let excess = (state.history.len() + bytes.len()).saturating_sub(HISTORY_LEN);
        state.history.drain(..excess);
        state.history.extend(bytes);
        state.since_boot = state.since_boot.saturating_add(bytes.len());
        for client in &state.attached {
            // A client that does not keep up loses output, as on a real serial line.
            let _ = send(client, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
        drop(state);
        // If the reader has gone, the VM runs on without one.
        console.take_if(|console| console.write_all(bytes).is_err());
    }
}

/// Sends a client the history after its length, then passes its input to the guest until it leaves.
fn serve_client(
    client: Arc<UnixStream>,
    state: &Mutex<ConsoleState>,
    mut input: &PipeWriter,
) -> io::Result<()> {
    {
        let mut state = state.lock().unwrap();
        let length = (state.history.len() as u32).to_be_bytes();
        // This cannot block while the lock is held: a new socket's buffer holds the whole history.
        (&*client).write_all(&[&length, &*state.history.make_contiguous()].concat())?;
        state.attached.push(client.clone());
    }
    let mut keys = [0; 1024];
    while let Ok(count @ 1..) = (&*client).read(&mut keys) {
        if input.write_all(&keys[..count]).is_err() {
            break;
        }
    }
    state
        .lock()
        .unwrap()
        .attached
        .retain(|other| !Arc::ptr_eq(other, &client));
    Ok(())
}
