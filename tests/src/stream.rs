//! Reading a stream of text as it comes.

use std::io::{Read, Write};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use crate::wait_timeout;

#[derive(Default)]
struct Captured {
    bytes: Vec<u8>,
    ended: bool,
}

/// The text that a pipe or socket has produced, read on a thread. It has a position, which each
/// `expect` moves on.
pub struct Stream {
    shared: Arc<(Mutex<Captured>, Condvar)>,
    position: usize,
}

impl Stream {
    /// Starts a thread that reads `source` to its end.
    pub fn new(mut source: impl Read + Send + 'static) -> Self {
        let shared = Arc::<(Mutex<Captured>, Condvar)>::default();
        let for_thread = shared.clone();
        thread::spawn(move || {
            let (captured, changed) = &*for_thread;
            let mut buffer = [0; 16 * 1024];
            while let Ok(len @ 1..) = source.read(&mut buffer) {
                captured.lock().unwrap().bytes.extend(&buffer[..len]);
                changed.notify_all();
            }
            captured.lock().unwrap().ended = true;
            changed.notify_all();
        });
        Self {
            shared,
            position: 0,
        }
    }

    /// Waits for `text`, moves past it, and returns what came before it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let mut searched = self.position;
        let mut found = None;
        let (captured, changed) = &*self.shared;
        let waiting = |captured: &mut Captured| {
            found = captured.bytes[searched..]
                .windows(text.len())
                .position(|window| window == text.as_bytes())
                .map(|at| searched + at);
            searched = captured
                .bytes
                .len()
                .saturating_sub(text.len())
                .max(searched);
            found.is_none() && !captured.ended
        };
        let (captured, _) = changed
            .wait_timeout_while(captured.lock().unwrap(), wait_timeout(), waiting)
            .unwrap();
        let before = String::from_utf8_lossy(
            &captured.bytes[self.position..found.unwrap_or(captured.bytes.len())],
        )
        .into_owned();
        let why = if captured.ended {
            "the stream ended"
        } else {
            "time ran out"
        };
        drop(captured);
        let Some(at) = found else {
            panic!("{why} before {text:?}; it gave:\n{}", tail(&before))
        };
        self.position = at + text.len();
        before
    }

    /// Waits for `prefix`, and returns the rest of its line.
    #[track_caller]
    pub fn line_after(&mut self, prefix: &str) -> String {
        self.expect(prefix);
        self.expect("\n").trim_end().into()
    }

    /// Everything so far, from the beginning.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.shared.0.lock().unwrap().bytes).into_owned()
    }

    /// Waits for the end, and returns everything from the beginning.
    #[track_caller]
    pub fn finish(&self) -> String {
        let (captured, changed) = &*self.shared;
        let timed_out = changed
            .wait_timeout_while(captured.lock().unwrap(), wait_timeout(), |captured| {
                !captured.ended
            })
            .unwrap()
            .1
            .timed_out();
        assert!(
            !timed_out,
            "the stream did not end; it gave:\n{}",
            tail(&self.text())
        );
        self.text()
    }
}

/// As much of the end of a text as is worth printing.
pub(crate) fn tail(text: &str) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(6000))..]
}

/// Sends `data` to a peer that echoes, reading meanwhile, and asserts that the same comes back.
#[track_caller]
pub fn echo_through<S: Sync>(stream: &S, data: &[u8])
where
    for<'a> &'a S: Read + Write,
{
    let mut received = vec![0; data.len()];
    thread::scope(|scope| {
        scope.spawn(|| {
            { stream }
                .write_all(data)
                .expect("the peer takes all the data")
        });
        { stream }
            .read_exact(&mut received)
            .expect("all the data comes back");
    });
    assert!(received == data, "the data came back changed");
}
