//! A VNC server on a Unix socket.
//!
//! Its thread sleeps until a client connects. While one waits for a picture, it looks at the frame
//! buffer a few times a second, and sends the tiles that have changed.

mod protocol;
mod session;
mod zrle;

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::keymap::HeldKeys;
use super::{BochsDisplay, Frame};
use crate::irq::EventNotifier;
use crate::legacy::I8042;
use crate::lock;
use crate::thread::{Thread, ThreadRole};
use crate::virtio::tablet::Pointer;
use session::Input;
pub use session::VncSession;

const MAX_CLIENTS: usize = 8;
/// The screen is looked at this often while it changes, and less and less often while it does not.
const SHORTEST_REFRESH: Duration = Duration::from_millis(30);
const LONGEST_REFRESH: Duration = Duration::from_millis(250);
/// Firmware buffers only a few keys, so a pasted line must be typed at a pace that it can follow.
const KEY_INTERVAL: Duration = Duration::from_millis(10);
/// With this many inputs waiting, clients are not read until the guest has been given some.
const INPUT_BACKLOG: usize = 1024;

/// Where the clients' keys and clicks go.
pub struct InputDevices {
    pub keyboard: Arc<I8042>,
    pub pointer: Option<Pointer>,
}

/// The handle to the server. It outlasts a reboot, so that clients stay connected through one.
#[derive(Default)]
pub struct VncServer {
    display: Mutex<Option<Arc<BochsDisplay>>>,
    /// With the keys that are down for the guest.
    input: Mutex<Option<(InputDevices, HeldKeys)>>,
}

impl VncServer {
    /// Also returns the server's thread, which ends once the handle is gone and it is next woken.
    pub fn new(listener: UnixListener) -> io::Result<(Arc<Self>, Thread)> {
        let (server, wakeup) = (Arc::<Self>::default(), EventNotifier::new()?);
        let (probes, health_checks) = mpsc::channel();
        let mut runner = ServerLoop {
            server: server.clone(),
            listener,
            wakeup: wakeup.clone(),
            health_checks,
            clients: Vec::new(),
            inputs: VecDeque::new(),
            next_input: Instant::now(),
            refresh: SHORTEST_REFRESH,
            last_refresh: Instant::now(),
        };
        let thread = Thread {
            name: "vnc".into(),
            role: ThreadRole::Vnc,
            probe: Arc::new(move || {
                let (reply, answer) = mpsc::channel();
                let _ = probes.send(reply);
                wakeup.signal();
                answer
            }),
            body: Box::new(move |confine| {
                confine();
                while Arc::strong_count(&runner.server) > 1 {
                    runner.serve();
                }
            }),
        };
        Ok((server, thread))
    }

    /// Without a display, clients see a black screen.
    pub fn connect_display(&self, display: Option<Arc<BochsDisplay>>) {
        *lock(&self.display) = display;
    }

    /// Without devices, as while the VM is paused, what clients type is dropped.
    pub fn connect_input(&self, devices: Option<InputDevices>) {
        let connected = devices.map(|devices| (devices, HeldKeys::default()));
        // The release of a key that is down now would be dropped too, or go to another host.
        if let Some((devices, held)) = std::mem::replace(&mut *lock(&self.input), connected) {
            for (key, is_down) in held.release_all() {
                devices.keyboard.set_key(key, is_down);
            }
        }
    }

    fn frame(&self) -> Frame {
        let display = lock(&self.display);
        (display.as_deref()).map_or_else(Frame::switched_off, BochsDisplay::frame)
    }
}

struct Client {
    stream: UnixStream,
    session: VncSession,
}

impl Client {
    /// Reads once, so that a client that never stops cannot hold up the others.
    fn receive(&mut self, server: &VncServer) -> io::Result<Vec<Input>> {
        let mut buffer = [0; 4096];
        match self.stream.read(&mut buffer) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(len) => self.session.received.extend(&buffer[..len]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        self.session.process(|| server.frame())
    }

    fn send(&mut self) {
        if !self.session.unsent.is_empty() {
            let sent = match self.stream.write(&self.session.unsent) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
                // A script may type and leave at once. The rest of what it sent still counts.
                written => written.unwrap_or(self.session.unsent.len()),
            };
            self.session.unsent.drain(..sent);
        }
    }
}

/// What the server's thread holds.
struct ServerLoop {
    server: Arc<VncServer>,
    listener: UnixListener,
    wakeup: EventNotifier,
    health_checks: Receiver<Sender<Result<(), String>>>,
    clients: Vec<Client>,
    inputs: VecDeque<Input>,
    next_input: Instant,
    refresh: Duration,
    last_refresh: Instant,
}

impl ServerLoop {
    fn serve(&mut self) {
        self.wait();
        self.wakeup.clear();
        for reply in self.health_checks.try_iter() {
            let _ = reply.send(Ok(()));
        }
        if let Ok((stream, _)) = self.listener.accept()
            && self.clients.len() < MAX_CLIENTS
            && stream.set_nonblocking(true).is_ok()
        {
            let session = VncSession::default();
            self.clients.push(Client { stream, session });
        }
        self.receive();
        self.deliver_input();
        self.refresh_clients();
        self.clients.iter_mut().for_each(Client::send);
    }

    fn wait(&self) {
        let mut watched = vec![
            PollFd::new(&self.listener, PollFlags::IN),
            PollFd::new(&self.wakeup, PollFlags::IN),
        ];
        for Client { stream, session } in &self.clients {
            if !session.unsent.is_empty() {
                watched.push(PollFd::new(stream, PollFlags::OUT));
            }
            if self.may_read(session) {
                watched.push(PollFd::new(stream, PollFlags::IN));
            }
        }
        let next_input = (!self.inputs.is_empty()).then_some(self.next_input);
        let timeout = (next_input.into_iter().chain(self.next_refresh()).min())
            .map(|due| due.saturating_duration_since(Instant::now()))
            .and_then(|left| Timespec::try_from(left).ok());
        let _ = rustix::event::poll(&mut watched, timeout.as_ref());
    }

    /// A client that asks without reading the answers must not make them pile up.
    fn may_read(&self, session: &VncSession) -> bool {
        const MORE_THAN_A_PICTURE: usize = 4 * BochsDisplay::MEMORY_LEN as usize;
        self.inputs.len() < INPUT_BACKLOG && session.unsent.len() < MORE_THAN_A_PICTURE
    }

    fn receive(&mut self) {
        for mut client in std::mem::take(&mut self.clients) {
            let received = match self.may_read(&client.session) {
                true => client.receive(&self.server),
                false => Ok(Vec::new()),
            };
            match received {
                Ok(inputs) => {
                    self.inputs.extend(inputs);
                    self.clients.push(client);
                }
                Err(error) => {
                    if error.kind() == ErrorKind::InvalidData {
                        log::warn!("a VNC client is dropped: {error}");
                    }
                    self.inputs.extend(client.session.close());
                }
            }
        }
    }

    fn deliver_input(&mut self) {
        let Some((devices, held)) = &mut *lock(&self.server.input) else {
            return self.inputs.clear();
        };
        while Instant::now() >= self.next_input
            && let Some(input) = self.inputs.pop_front()
        {
            // The guest is about to draw its answer.
            self.refresh = SHORTEST_REFRESH;
            match (input, &devices.pointer) {
                (Input::Key(key, is_down), _) => {
                    held.key(key, is_down);
                    devices.keyboard.set_key(key, is_down);
                    self.next_input = Instant::now() + KEY_INTERVAL;
                }
                (Input::Pointer(state), Some(pointer)) => pointer.set(state),
                (Input::Pointer(_), None) => {}
            }
        }
    }

    fn next_refresh(&self) -> Option<Instant> {
        let is_wanted = (self.clients.iter()).any(|client| client.session.wants_picture());
        is_wanted.then(|| self.last_refresh + self.refresh)
    }

    fn refresh_clients(&mut self) {
        if self.next_refresh().is_none_or(|due| due > Instant::now()) {
            return;
        }
        let frame = self.server.frame();
        self.last_refresh = Instant::now();
        self.refresh = (self.refresh * 5 / 4).min(LONGEST_REFRESH);
        for Client { session, .. } in &mut self.clients {
            if session.wants_picture() && session.update(&frame) {
                self.refresh = SHORTEST_REFRESH;
            }
        }
    }
}

#[test]
fn a_key_that_is_down_at_a_pause_is_let_go() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("vnc");
    let (server, thread) = VncServer::new(UnixListener::bind(&path).unwrap()).unwrap();
    std::thread::spawn(move || (thread.body)(&|| ()));
    let (irq, events) = (EventNotifier::new().unwrap(), crate::event::IgnoreEvents);
    let keyboard = Arc::new(I8042::new(irq.clone(), Arc::new(events), None));
    server.connect_input(Some(InputDevices {
        keyboard: keyboard.clone(),
        pointer: None,
    }));

    let mut client = UnixStream::connect(path).unwrap();
    let (handshake, press_ctrl) = (b"RFB 003.008\n\x01\x01", [4, 1, 0, 0, 0, 0, 0xff, 0xe3]);
    client
        .write_all(&[&handshake[..], &press_ctrl].concat())
        .unwrap();
    let deadline = Timespec::try_from(Duration::from_secs(60)).unwrap();
    rustix::event::poll(&mut [PollFd::new(&irq, PollFlags::IN)], Some(&deadline)).unwrap();
    server.connect_input(None);
    assert_eq!(keyboard.read_burst(), [0x14, 0xf0, 0x14]);
}
