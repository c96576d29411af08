//! The agent as a process on a Unix socket, spoken to as any client of the stock agent would.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use protocol::frame::{Frame, INPUT_WINDOW, MAX_PAYLOAD};
use protocol::{Base64, Exit, TerminalSize};
use serde_json::{Value, json};
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_husk-agent");
const TIMEOUT: Duration = Duration::from_secs(60);

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < TIMEOUT, "waited in vain");
        std::thread::sleep(Duration::from_millis(10));
    }
}

struct Agent {
    process: Child,
    folder: TempDir,
}

impl Agent {
    fn start() -> Self {
        // It runs on the test's own machine, which must stay as it is.
        let disabled = "guest-shutdown,guest-set-time,guest-fsfreeze-freeze,husk-configure-network";
        let folder = TempDir::new().unwrap();
        let mut command = Command::new(PROGRAM);
        command
            .args(["--disable", disabled, "--unix", "socket"])
            .current_dir(&folder);
        Self {
            process: command.spawn().unwrap(),
            folder,
        }
    }

    fn connect(&self) -> Client {
        let socket = eventually(|| UnixStream::connect(self.folder.path().join("socket")).ok());
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Client(BufReader::new(socket))
    }

    fn stream(&self, command: &str, arguments: Value) -> Client {
        let mut client = self.connect();
        client.ok(command, arguments);
        client
    }

    fn shell(&self, script: &str) -> Client {
        self.stream(
            "husk-exec-stream",
            json!({ "path": "sh", "arg": ["-c", script] }),
        )
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

struct Client(BufReader<UnixStream>);

impl Client {
    fn exchange(&mut self, request: &[u8]) -> Vec<u8> {
        self.0.get_ref().write_all(request).unwrap();
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line).unwrap();
        line
    }

    fn call(&mut self, command: &str, arguments: Value) -> Value {
        let request = json!({ "execute": command, "arguments": arguments });
        serde_json::from_slice(&self.exchange(format!("{request}\n").as_bytes())).unwrap()
    }

    fn ok(&mut self, command: &str, arguments: Value) -> Value {
        let reply = self.call(command, arguments);
        reply
            .get("return")
            .unwrap_or_else(|| panic!("{command}: {reply}"))
            .clone()
    }

    fn send(&self, frame: Frame) {
        frame.write_to(self.0.get_ref()).unwrap();
    }

    fn receive(&mut self) -> Frame {
        Frame::read_from(&mut self.0).unwrap()
    }

    /// The output, the error output, and the frame that ends the stream.
    fn finish(mut self) -> (Vec<u8>, Vec<u8>, Frame) {
        let (mut output, mut errors) = (Vec::new(), Vec::new());
        loop {
            match self.receive() {
                Frame::Output(bytes) => output.extend(bytes),
                Frame::ErrorOutput(bytes) => errors.extend(bytes),
                Frame::InputTaken => {}
                last => return (output, errors, last),
            }
        }
    }
}

fn exited(code: i32) -> Frame {
    Frame::Exit(Exit::ExitCode(code))
}

#[test]
fn the_program_needs_no_loader() {
    const PT_INTERP: u8 = 3;
    let elf = fs::read(PROGRAM).unwrap();
    let (table, count) = (usize::from(elf[32]), usize::from(elf[56]));
    let kinds: Vec<_> = elf[table..]
        .chunks(56)
        .take(count)
        .map(|header| &header[..4])
        .collect();
    assert!(kinds.len() > 2 && !kinds.contains(&&[PT_INTERP, 0, 0, 0][..]));
}

#[test]
fn the_sentinel_drops_half_a_request_and_errors_keep_the_connection() {
    let agent = Agent::start();
    let mut client = agent.connect();
    let sync = b"{\"execute\":\"guest-pi\xff{\"execute\":\"guest-sync-delimited\",\"arguments\":{\"id\":7}}";
    assert_eq!(client.exchange(sync), b"\xff{\"return\":7}\n");
    assert!(
        client
            .exchange(b"nonsense\n")
            .starts_with(br#"{"error":{"class":"GenericError""#)
    );
    let with_id = client.exchange(b"{\n \"execute\": \"guest-ping\",\n \"id\": \"\\\"}\"\n}");
    assert_eq!(with_id, b"{\"id\":\"\\\"}\",\"return\":{}}\n");
    assert_eq!(
        client.call("guest-dance", json!({}))["error"]["class"],
        "CommandNotFound"
    );
}

#[test]
fn a_disabled_command_is_refused_and_advertised_as_that() {
    let agent = Agent::start();
    let mut client = agent.connect();
    let refusal = &client.call("husk-configure-network", json!({}))["error"]["desc"];
    assert!(
        refusal.as_str().unwrap().contains("has been disabled"),
        "{refusal}"
    );
    let info = client.ok("guest-info", json!({}));
    let enabled = |name: &str| {
        let mut commands = info["supported_commands"].as_array().unwrap().iter();
        commands.find(|command| command["name"] == name).unwrap()["enabled"] == true
    };
    assert!(
        enabled("husk-exec-stream") && enabled("husk-forward-tcp") && !enabled("guest-shutdown")
    );

    let misspelt = Command::new(PROGRAM)
        .arg("--disable=guest-exce")
        .output()
        .unwrap();
    assert_eq!(misspelt.status.code(), Some(2));
}

#[test]
fn exec_collects_output_up_to_its_cap_and_tells_a_signal_from_an_exit_code() {
    let agent = Agent::start();
    let mut client = agent.connect();
    let mut run = |script: &str| {
        let exec = json!({ "path": "sh", "arg": ["-c", script], "input-data": "aW4=", "capture-output": true });
        let pid = client.ok("guest-exec", exec);
        let ended =
            || Some(client.ok("guest-exec-status", pid.clone())).filter(|s| s["exited"] == true);
        eventually(ended)
    };
    let status = run("cat; printf err >&2; exit 3");
    assert_eq!(
        (&status["out-data"], &status["err-data"]),
        (&json!("aW4="), &json!("ZXJy"))
    );
    assert_eq!(status["exitcode"], 3);
    assert_eq!(run("kill -9 $$"), json!({ "exited": true, "signal": 9 }));
    assert_eq!(run("head -c 16777217 /dev/zero")["out-truncated"], true);
}

#[test]
fn file_handles_outlive_a_connection() {
    let agent = Agent::start();
    let handle = agent
        .connect()
        .ok("guest-file-open", json!({ "path": "file", "mode": "wb+" }));
    let mut client = agent.connect();
    let text = Base64(b"hello world".into());
    assert_eq!(
        client.ok(
            "guest-file-write",
            json!({ "handle": handle, "buf-b64": text })
        )["count"],
        11
    );
    client.ok("guest-file-flush", json!({ "handle": handle }));
    let seek = json!({ "handle": handle, "offset": -5, "whence": "end" });
    assert_eq!(client.ok("guest-file-seek", seek)["position"], 6);
    let rest = json!({ "count": 5, "buf-b64": Base64(b"world".into()), "eof": true });
    assert_eq!(
        client.ok("guest-file-read", json!({ "handle": handle })),
        rest
    );
    client.ok("guest-file-close", json!({ "handle": handle }));
    assert!(client.call("guest-file-read", json!({ "handle": handle }))["error"].is_object());
}

#[test]
fn facts_match_the_machine() {
    let agent = Agent::start();
    let mut client = agent.connect();
    let kernel = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap();
    assert_eq!(
        client.ok("guest-get-host-name", json!({}))["host-name"],
        kernel("hostname").trim()
    );
    assert_eq!(
        client.ok("guest-get-osinfo", json!({}))["kernel-release"],
        kernel("osrelease").trim()
    );
    assert_eq!(
        client.ok("guest-network-get-interfaces", json!({}))[0]["name"],
        "lo"
    );
    assert!(client.ok("guest-get-timezone", json!({}))["offset"].is_i64());
    let seconds = client.ok("guest-get-time", json!({})).as_u64().unwrap() / 1_000_000_000;
    assert!(
        std::time::UNIX_EPOCH
            .elapsed()
            .unwrap()
            .as_secs()
            .abs_diff(seconds)
            < 60
    );
}

#[test]
fn a_stream_keeps_its_outputs_apart_and_has_no_cap() {
    let agent = Agent::start();
    let client = agent.shell("cat >&2; head -c 20000000 /dev/zero; exit 7");
    client.send(Frame::Input(b"\0\xff\r\n".into()));
    client.send(Frame::EndOfInput);
    let (output, errors, last) = client.finish();
    assert_eq!(
        (output.len(), &errors[..], last),
        (20_000_000, &b"\0\xff\r\n"[..], exited(7))
    );
}

#[test]
fn a_signal_passes_input_that_is_not_read() {
    let agent = Agent::start();
    let client = agent.shell("exec sleep 600");
    // The pipe takes one frame, which is acknowledged.
    (0..=INPUT_WINDOW).for_each(|_| client.send(Frame::Input(vec![0; MAX_PAYLOAD])));
    client.send(Frame::Signal(15));
    assert_eq!(client.finish().2, Frame::Exit(Exit::Signal(15)));
}

#[test]
fn a_terminal_can_be_resized() {
    let agent = Agent::start();
    let script = "stty -echo; stty size; read line; stty size </dev/tty";
    let tty = json!({ "rows": 24, "columns": 80 });
    let mut client = agent.stream(
        "husk-exec-stream",
        json!({ "path": "sh", "arg": ["-c", script], "tty": tty }),
    );
    let Frame::Output(first) = client.receive() else {
        panic!("no output")
    };
    client.send(Frame::Resize(TerminalSize {
        rows: 50,
        columns: 132,
    }));
    client.send(Frame::Input(b"\n".into()));
    let (rest, _, last) = client.finish();
    assert_eq!(
        ([first, rest].concat(), last),
        (b"24 80\r\n50 132\r\n".into(), exited(0))
    );
}

#[test]
fn a_child_that_keeps_the_output_open_does_not_hold_up_the_end() {
    let agent = Agent::start();
    let (output, _, last) = agent
        .shell("(while echo >&2; do sleep 0.1; done) & echo done")
        .finish();
    assert_eq!((&output[..], last), (&b"done\n"[..], exited(0)));
}

#[test]
fn hanging_up_ends_even_a_program_that_ignores_it() {
    let agent = Agent::start();
    let mut client = agent.shell("trap '' HUP; printf $$; exec sleep 600");
    let Frame::Output(pid) = client.receive() else {
        panic!("no output")
    };
    drop(client);
    let process = Path::new("/proc").join(String::from_utf8(pid).unwrap());
    eventually(|| (!process.exists()).then_some(()));
}

#[test]
fn an_upload_replaces_a_file_whole_or_not_at_all() {
    let agent = Agent::start();
    let file = agent.folder.path().join("file");
    fs::write(&file, "old").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o750)).unwrap();
    symlink("file", agent.folder.path().join("link")).unwrap();
    let upload = || {
        let client = agent.stream("husk-file-upload", json!({ "path": "link", "mode": 0o600 }));
        client.send(Frame::Input(b"new".into()));
        client
    };
    drop(upload());
    eventually(|| (fs::read_dir(&agent.folder).unwrap().count() == 3).then_some(()));
    assert_eq!(fs::read(&file).unwrap(), b"old");

    let client = upload();
    client.send(Frame::EndOfInput);
    assert_eq!(client.finish().2, Frame::Done);
    let mut client = agent.connect();
    assert_eq!(
        client.ok("husk-file-download", json!({ "path": "file" }))["mode"],
        0o750
    );
    assert_eq!(client.finish(), (b"new".into(), Vec::new(), Frame::Done));

    let client = agent.stream("husk-file-upload", json!({ "path": "/dev/full" }));
    client.send(Frame::Input(b"x".into()));
    assert!(matches!(client.finish().2, Frame::Failed(why) if why.contains("No space left")));
}

#[test]
fn forwarding_passes_a_half_close() {
    let agent = Agent::start();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let mut client = agent.stream("husk-forward-tcp", json!({ "port": port }));
    client.0.get_ref().write_all(b"question").unwrap();
    client.0.get_ref().shutdown(Shutdown::Write).unwrap();
    let (mut server, _) = listener.accept().unwrap();
    let mut text = String::new();
    server.read_to_string(&mut text).unwrap();
    server.write_all(b" and answer").unwrap();
    drop(server);
    client.0.read_to_string(&mut text).unwrap();
    assert_eq!(text, "question and answer");
}
