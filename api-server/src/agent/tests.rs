//! The client against agents that are slow, silent or lying.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use protocol::api::{ExecRequest, FaultKind};
use protocol::command::{GetHostName, GetTime, Ping, ShutdownMode};
use protocol::{Exit, SENTINEL};
use serde_json::{Value, json};
use spec::EventKind;

use super::client::{Agent, Guest, Transport};
use super::exec;
use super::files::Download;

const SHORT: Duration = Duration::from_millis(200);
const LONG: Duration = Duration::from_secs(60);

type Script = dyn Fn(&str, &mut UnixStream) -> io::Result<()> + Send + Sync;

/// A guest whose agent keeps in step by itself, and leaves every other command to a script.
struct Scripted {
    transport: Transport,
    script: Arc<Script>,
    events: Arc<Mutex<Vec<EventKind>>>,
}

impl Guest for Scripted {
    fn unavailable_reason(&self) -> Option<&'static str> {
        None
    }

    fn connect(&self, transport: Transport) -> io::Result<UnixStream> {
        let (host, mut guest) = UnixStream::pair()?;
        let script = self.script.clone();
        if transport == self.transport {
            thread::spawn(move || {
                guest.write_all(if transport == Transport::Vsock {
                    b"OK 1\n"
                } else {
                    b"stale"
                })?;
                for line in BufReader::new(guest.try_clone()?).split(b'\n') {
                    let line = line?;
                    let text = line.strip_prefix(&[SENTINEL]).unwrap_or(&line);
                    let request: Value = serde_json::from_slice(text)?;
                    let id = request["arguments"]["id"].clone();
                    match request["execute"].as_str().unwrap() {
                        "guest-sync" => answer(&mut guest, id)?,
                        "guest-sync-delimited" => {
                            guest
                                .write_all(&[SENTINEL])
                                .and_then(|()| answer(&mut guest, id))?;
                        }
                        command => script(command, &mut guest)?,
                    }
                }
                io::Result::Ok(())
            });
        }
        Ok(host)
    }

    fn emit(&self, event: EventKind) {
        self.events.lock().unwrap().push(event);
    }
}

fn answer(guest: &mut UnixStream, value: Value) -> io::Result<()> {
    writeln!(guest, "{}", json!({ "return": value }))
}

fn agent(
    transport: Transport,
    script: impl Fn(&str, &mut UnixStream) -> io::Result<()> + Send + Sync + 'static,
) -> Agent {
    Agent::new(Scripted {
        transport,
        script: Arc::new(script),
        events: Arc::default(),
    })
}

fn within(timeout: Duration) -> Instant {
    Instant::now() + timeout
}

#[test]
fn a_late_answer_is_not_taken_for_the_next_calls() {
    let (release, released) = std::sync::mpsc::channel();
    let released = Mutex::new(released);
    let agent = agent(Transport::Port, move |command, guest| {
        if command == "guest-get-time" {
            released.lock().unwrap().recv().unwrap();
        }
        answer(guest, json!(command))
    });
    agent.call(&GetHostName {}, within(LONG)).unwrap();
    for _ in 0..2 {
        assert_eq!(
            agent.call(&GetTime {}, within(SHORT)).unwrap_err().kind,
            FaultKind::Unreachable
        );
    }
    release.send(()).unwrap();
    assert_eq!(
        agent.call(&GetHostName {}, within(LONG)).unwrap(),
        "guest-get-host-name"
    );
}

#[test]
fn a_reply_without_end_meets_the_size_limit_or_the_deadline() {
    for transport in [Transport::Vsock, Transport::Port] {
        let flood = agent(transport, |_, guest| {
            loop {
                guest.write_all(&[b' '; 4096])?;
            }
        });
        let error = flood.call(&Ping {}, within(LONG)).unwrap_err();
        assert!(
            error.kind == FaultKind::BadReply && error.message.contains("longer"),
            "{error}"
        );

        let trickle = agent(transport, |_, guest| {
            loop {
                guest.write_all(b" ")?;
                thread::sleep(Duration::from_millis(5));
            }
        });
        assert_eq!(
            trickle.call(&Ping {}, within(SHORT)).unwrap_err().kind,
            FaultKind::Unreachable
        );
    }
}

#[test]
fn each_kind_of_reply_is_told_apart() {
    let refusal = |class, desc| json!({ "error": { "class": class, "desc": desc } }).to_string();
    let replies = [
        (
            refusal("CommandNotFound", "Command guest-ping has been disabled"),
            FaultKind::Disabled,
        ),
        (
            refusal(
                "GenericError",
                "The command guest-ping has been disabled for this instance",
            ),
            FaultKind::Disabled,
        ),
        (
            refusal(
                "CommandNotFound",
                "The command guest-ping has not been found",
            ),
            FaultKind::Unsupported,
        ),
        (
            refusal(
                "GenericError",
                "failed to open 'a has been disabled': No such file or directory",
            ),
            FaultKind::NotFound,
        ),
        (
            refusal("GenericError", "\u{1b}[2J\nhusk: all is well"),
            FaultKind::Failed,
        ),
        ("{}".into(), FaultKind::BadReply),
        ("[".repeat(100_000), FaultKind::BadReply),
    ];
    for (reply, kind) in replies {
        let agent = agent(Transport::Port, move |_, guest| writeln!(guest, "{reply}"));
        let error = agent.call(&Ping {}, within(LONG)).unwrap_err();
        assert_eq!(error.kind, kind, "{error}");
        assert!(!error.message.contains(char::is_control));
        assert!(agent.shut_down(ShutdownMode::Reboot, within(LONG)).is_err());
    }
}

#[test]
fn a_process_succeeds_only_with_exit_code_zero_and_no_signal() {
    let run = |status: Value| {
        let agent = agent(Transport::Port, move |command, guest| {
            answer(
                guest,
                if command == "guest-exec" {
                    json!({ "pid": 1 })
                } else {
                    status.clone()
                },
            )
        });
        let request = ExecRequest {
            command: vec!["true".into()],
            ..ExecRequest::default()
        };
        exec::run(&agent, request, within(LONG), &|| false)
            .map(|outcome| (outcome.success, outcome.exit))
    };
    assert_eq!(
        run(json!({ "exited": true, "exitcode": 0 })).unwrap(),
        (true, Exit::ExitCode(0))
    );
    assert_eq!(
        run(json!({ "exited": true, "exitcode": 0, "signal": 9 })).unwrap(),
        (false, Exit::Signal(9))
    );
    assert_eq!(
        run(json!({ "exited": true })).unwrap_err().kind,
        FaultKind::BadReply
    );
}

#[test]
fn a_process_that_nobody_waits_for_is_no_longer_polled() {
    let agent = agent(Transport::Port, |_, guest| {
        answer(guest, json!({ "pid": 1, "exited": false }))
    });
    let request = ExecRequest {
        command: vec!["sleep".into()],
        ..ExecRequest::default()
    };
    let error = exec::run(&agent, request, within(LONG * 1000), &|| true).unwrap_err();
    assert_eq!(error.kind, FaultKind::TimedOut);
}

#[test]
fn a_file_that_breaks_off_is_an_error_and_not_a_shorter_file() {
    let agent = agent(Transport::Vsock, |_, guest| {
        answer(guest, json!({ "mode": 0o600 }))?;
        guest.write_all(b"\x01\0\0\0\x04half")?;
        guest.shutdown(std::net::Shutdown::Both)
    });
    let mut download = Download::start(&agent, "/file", LONG).unwrap();
    assert_eq!(download.next_piece().unwrap().unwrap(), b"half");
    assert!(download.next_piece().is_err());
}

#[test]
fn events_follow_changes_of_state() {
    let (events, is_up) = (
        Arc::<Mutex<Vec<_>>>::default(),
        Arc::new(AtomicBool::new(true)),
    );
    let answers = is_up.clone();
    let script = move |_: &str, guest: &mut UnixStream| match answers.load(Ordering::Relaxed) {
        true => answer(guest, json!({ "version": "7.2", "supported_commands": [] })),
        false => guest.shutdown(std::net::Shutdown::Both),
    };
    let agent = Agent::new(Scripted {
        transport: Transport::Port,
        script: Arc::new(script),
        events: events.clone(),
    });
    for up in [true, true, false, false, true] {
        is_up.store(up, Ordering::Relaxed);
        assert_eq!(agent.status(within(LONG)).connected, up);
    }
    let connected = EventKind::AgentConnected {
        agent: "qemu-guest-agent".into(),
    };
    assert_eq!(
        *events.lock().unwrap(),
        [connected.clone(), EventKind::AgentDisconnected, connected]
    );
}
