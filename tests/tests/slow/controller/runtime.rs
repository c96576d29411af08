//! Runs a VM's pods as processes, with the bare-metal guest, and serves the kubelet's `exec` for them.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{env, fs, thread};

use husk_tests::*;
use tungstenite::handshake::server::{Request, Response};
use tungstenite::{Error, Message};

use super::kubelet::{Kubelet, POD_ADDRESS};

/// The channels of the protocol, whose number starts each message.
const STDIN: u8 = 0;
const STATUS: u8 = 3;
const CLOSE: u8 = 255;

/// Each pod's folder, by its name.
type Pods = Arc<Mutex<HashMap<String, Husk>>>;

/// The container runtime of a [`Kubelet`].
pub struct Runtime {
    pods: Pods,
    /// A folder for each claim, which every pod that names it shares.
    claims: TempDir,
    _tls: Process,
}

impl Runtime {
    pub fn start(node: &Kubelet) -> Self {
        let (listener, pods) = (TcpListener::bind("127.0.0.1:0").unwrap(), Pods::default());
        let mut socat = Command::new("socat");
        socat.current_dir(env::var_os("HUSK_CLUSTER_DIR").unwrap());
        socat.args([
            "-d",
            "-d",
            "OPENSSL-LISTEN:10250,fork,reuseaddr,verify=0,cert=server.crt,key=server.key",
        ]);
        let mut tls = Process::spawn(socat.arg(format!("TCP:{}", listener.local_addr().unwrap())));
        tls.stderr.expect("listening on");
        let known = Arc::downgrade(&pods);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Some(pods) = known.upgrade() else { return };
                thread::spawn(move || exec(stream, pods));
            }
        });
        let status = json!({
            "addresses": [{"type": "InternalIP", "address": POD_ADDRESS}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
        });
        node.patch(
            &format!("node/{} --subresource status", node.0),
            json!({"status": status}),
        );
        // All pods share the cluster's network namespace, where this is an ephemeral port.
        fs::write("/proc/sys/net/ipv4/ip_local_reserved_ports", "49152").unwrap();
        Self {
            pods,
            claims: scratch(),
            _tls: tls,
        }
    }

    /// Starts the command of the VM's new pod. Gives the pod's name too.
    pub fn run(&self, node: &Kubelet, vm: &str) -> (String, Process) {
        let (pod, husk) = (node.new_pod(vm), Husk::new());
        let instance = pod["metadata"]["annotations"]["husk.io/instance"].as_str();
        fs::write(husk.path("instance.json"), instance.unwrap()).unwrap();
        husk.run("mkdir -p volumes/.kernel; cp $GUEST volumes/.kernel/vmlinux");
        let container = &pod["spec"]["containers"][0];
        for volume in pod["spec"]["volumes"].as_array().unwrap() {
            // The tests name each volume after its claim.
            if let Some(name) = volume["persistentVolumeClaim"]["claimName"].as_str() {
                let folder = self.claims.path().join(name);
                fs::create_dir_all(&folder).unwrap();
                symlink(folder, husk.path("volumes").join(name)).unwrap();
            }
        }
        let flag = container["command"][3].as_str().unwrap_or_default();
        let mut command = husk.command(&format!(
            "exec husk run instance.json --volumes volumes {flag}"
        ));
        for variable in container["env"].as_array().unwrap() {
            let source = &variable["valueFrom"]["secretKeyRef"];
            if let (Some(secret), Some(key)) = (source["name"].as_str(), source["key"].as_str()) {
                let value = node.kubectl(&format!(
                    "get secret {secret} -o go-template={{{{.data.{key}|base64decode}}}}"
                ));
                command.env(variable["name"].as_str().unwrap(), value);
            }
        }
        let process = Process::spawn(&mut command);
        let name = pod["metadata"]["name"].as_str().unwrap();
        self.pods.lock().unwrap().insert(name.into(), husk);
        (node.take(&pod), process)
    }

    /// Asks the VMM of a pod for one of its routes.
    pub fn ask_vmm(&self, pod: &str, route: &str) -> Value {
        let socket = self.pods.lock().unwrap()[pod].path("run/vm/api.sock");
        Api { socket }.get(route)
    }
}

/// Serves one request for `/exec/NAMESPACE/POD/CONTAINER`. As under containerd, the command goes on
/// if its client goes away.
fn exec(stream: TcpStream, pods: Pods) {
    let mut uri = None;
    let accept = |request: &Request, mut response: Response| {
        uri = Some(request.uri().clone());
        let protocol = "v5.channel.k8s.io".parse().unwrap();
        response
            .headers_mut()
            .insert("sec-websocket-protocol", protocol);
        Ok(response)
    };
    let mut socket = tungstenite::accept_hdr(stream, accept).unwrap();
    socket
        .get_ref()
        .set_read_timeout(Some(Duration::from_millis(20)))
        .unwrap();
    let uri = uri.unwrap();
    let words = uri
        .query()
        .unwrap()
        .split('&')
        .filter_map(|part| part.strip_prefix("command="));
    let words = words
        .skip(1)
        .map(|word| word.replace("%3A", ":").replace("%3D", "="));
    let line = format!("exec husk {}", Vec::from_iter(words).join(" "));
    // With no mount namespace, the pod's volumes are not in their usual place.
    let line = line.replace(" attach ", " attach --volumes volumes ");
    let name = uri.path().split('/').nth(3).unwrap();
    // The nodes of earlier tests have this address too.
    let Some(mut command) = (pods.lock().unwrap().get(name)).map(|pod| pod.command(&line)) else {
        return;
    };
    drop(pods);
    let mut child = (command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped()))
    .spawn()
    .unwrap();

    let (sender, printed) = mpsc::channel();
    let outputs: [Box<dyn Read + Send>; 2] = [
        Box::new(child.stdout.take().unwrap()),
        Box::new(child.stderr.take().unwrap()),
    ];
    for ((channel, mut output), sender) in (1..).zip(outputs).zip([sender.clone(), sender]) {
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(len @ 1..) = output.read(&mut buffer) {
                let _ = sender.send([&[channel], &buffer[..len]].concat());
            }
        });
    }
    loop {
        match printed.try_recv() {
            Ok(bytes) => drop(socket.send(Message::binary(bytes))),
            Err(mpsc::TryRecvError::Disconnected) => break,
            Err(mpsc::TryRecvError::Empty) => match socket.read() {
                Ok(Message::Binary(bytes)) => match (&bytes[..], &mut child.stdin) {
                    ([STDIN, text @ ..], Some(stdin)) => drop(stdin.write_all(text)),
                    ([CLOSE, STDIN], stdin) => *stdin = None,
                    _ => {}
                },
                Ok(_) => {}
                Err(Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => break,
            },
        }
    }
    let status =
        json!({"status": if child.wait().unwrap().success() { "Success" } else { "Failure" }});
    let _ = socket.send(Message::binary(
        [&[STATUS], status.to_string().as_bytes()].concat(),
    ));
    let _ = socket.close(None);
}
