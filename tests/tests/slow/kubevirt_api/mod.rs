//! KubeVirt's API as its users call it, for the tests of the controller.

use std::net::TcpStream;
use std::process::Command;

use husk_tests::*;
use tungstenite::WebSocket;
use tungstenite::client::IntoClientRequest;

/// The stock machine of Cluster API's provider, with what the provider adds to it.
pub const CLUSTER_API_MACHINE: &str = include_str!("machine.yaml");

/// A namespace at the `restricted` level, with the VMs of one test.
pub struct Namespace(pub &'static str);

impl Namespace {
    pub fn new(name: &'static str) -> Self {
        let metadata =
            json!({"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}});
        kubectl_apply(
            &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}).to_string(),
        );
        let namespace = Self(name);
        namespace.wait("serviceaccount/default", "/metadata/name", "default");
        namespace
    }

    #[track_caller]
    pub fn kubectl(&self, words: &str) -> String {
        kubectl(&format!("-n {} {words}", self.0))
    }

    pub fn try_kubectl(&self, words: &str, input: impl ToString) -> Result<String, String> {
        try_kubectl(&format!("-n {} {words}", self.0), &input.to_string())
    }

    #[track_caller]
    pub fn apply(&self, objects: impl ToString) -> String {
        self.try_kubectl("apply -f -", objects).unwrap()
    }

    #[track_caller]
    pub fn patch(&self, object: &str, patch: Value) {
        self.try_kubectl(
            &format!("patch {object} --type merge --patch-file /dev/stdin"),
            patch,
        )
        .unwrap();
    }

    /// Null if there is no such object.
    #[track_caller]
    pub fn get(&self, object: &str) -> Value {
        self.kubectl(&format!("get {object} --ignore-not-found -o json"))
            .parse()
            .unwrap_or_default()
    }

    /// Gives the object once `check` holds for it.
    #[track_caller]
    pub fn wait_until(&self, object: &str, what: &str, check: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("{object} to have {what}"), || {
            let found = Some(self.get(object)).filter(&check);
            if found.is_none() {
                // The nodes need the processor more than kubectl does.
                std::thread::sleep(wait_timeout() / 300);
            }
            found
        })
    }

    #[track_caller]
    pub fn wait(&self, object: &str, pointer: &str, wanted: impl Into<Value>) -> Value {
        let wanted = wanted.into();
        self.wait_until(object, &format!("{wanted} at {pointer}"), |found| {
            *found.pointer(pointer).unwrap_or(&Value::Null) == wanted
        })
    }

    /// Waits for a VM's `printableStatus`.
    #[track_caller]
    pub fn wait_status(&self, vm: &str, status: &str) -> Value {
        self.wait(&format!("vm/{vm}"), "/status/printableStatus", status)
    }

    #[track_caller]
    pub fn wait_condition(&self, object: &str, kind: &str, status: &str) -> Value {
        self.wait_until(object, &format!("{kind}={status}"), |found| {
            condition(found, kind)["status"] == status
        })
    }

    /// The path of a subresource, given as `vm/NAME/start` or `vmi/NAME/pause`.
    pub fn subresource(&self, short: &str) -> String {
        let (kind, rest) = short.split_once('/').unwrap();
        let plural = if kind == "vm" {
            "virtualmachines"
        } else {
            "virtualmachineinstances"
        };
        format!(
            "/apis/subresources.kubevirt.io/v1/namespaces/{}/{plural}/{rest}",
            self.0
        )
    }

    pub fn put(&self, subresource: &str, body: Value) -> Result<String, String> {
        try_kubectl(
            &format!("replace --raw {} -f -", self.subresource(subresource)),
            &body.to_string(),
        )
    }

    /// Adds the claim `name` to a VM, as a virtio disk with that serial number.
    #[track_caller]
    pub fn add_volume(&self, vm: &str, name: &str) {
        let body = json!({
            "name": name,
            "disk": {"serial": name, "disk": {"bus": "virtio"}},
            "volumeSource": {"persistentVolumeClaim": {"claimName": name}},
        });
        self.put(&format!("vm/{vm}/addvolume"), body).unwrap();
    }

    /// Opens a websocket as virtctl does. A refusal gives its status code.
    pub fn open(&self, subresource: &str, user: &str) -> Result<Websocket, u16> {
        let mut proxy = Process::spawn(Command::new("kubectl").args(["proxy", "--port=0"]));
        let address = proxy.stdout.line_after("Starting to serve on ");
        let mut request = format!("ws://{address}{}", self.subresource(subresource))
            .into_client_request()
            .unwrap();
        for (name, value) in [
            ("sec-websocket-protocol", "plain.kubevirt.io"),
            ("impersonate-user", user),
        ] {
            request.headers_mut().insert(name, value.parse().unwrap());
        }
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(wait_timeout())).unwrap();
        match tungstenite::client(request, stream) {
            Ok((socket, _)) => Ok(Websocket {
                socket,
                _proxy: proxy,
            }),
            Err(tungstenite::HandshakeError::Failure(tungstenite::Error::Http(response))) => {
                Err(response.status().as_u16())
            }
            Err(error) => panic!("{error}"),
        }
    }

    /// Makes the users `editor` and `viewer`, with Kubernetes' own roles.
    pub fn add_users(&self) {
        for (role, user) in [("edit", "editor"), ("view", "viewer")] {
            self.kubectl(&format!(
                "create rolebinding {user} --clusterrole {role} --user {user}"
            ));
            let may = || {
                self.try_kubectl(
                    &format!("auth can-i list virtualmachines.kubevirt.io --as {user}"),
                    "",
                )
            };
            wait_until("the roles to be aggregated", || may().is_ok());
        }
    }

    /// Starts a playbook that makes the VM `ansible`, starts it, finds it in the inventory, and stops it.
    pub fn spawn_ansible(&self) -> (Process, TempDir) {
        let (folder, home) = (
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests/slow/kubevirt_api"),
            scratch(),
        );
        let mut command = Command::new("python3");
        command
            .args([
                "-m",
                "ansible",
                "playbook",
                "-i",
                "inventory.kubevirt.yaml",
                "playbook.yaml",
            ])
            .current_dir(folder);
        command.args(["-e", &format!("vm_namespace={}", self.0)]);
        command
            .env("PYTHONPATH", fixture("ansible"))
            .env("HOME", home.path())
            .env("LC_ALL", "C.UTF-8");
        (Process::spawn(&mut command), home)
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for words in [
                "get vm,vmi,vmim -o jsonpath={range.items[*]}{.kind}/{.metadata.name}{.status}{\"\\n\"}{end}",
                "get pods,events -o wide",
            ] {
                eprintln!(
                    "{}",
                    self.try_kubectl(words, "").unwrap_or_else(|error| error)
                );
            }
        }
    }
}

/// A stream of bytes to a VM, through the API server.
pub struct Websocket {
    socket: WebSocket<TcpStream>,
    _proxy: Process,
}

impl Websocket {
    pub fn send(&mut self, text: &str) {
        self.socket.send(text.as_bytes().into()).unwrap();
    }

    /// Reads until `text` has come, and gives all that it has read.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let (mut seen, started) = (String::new(), std::time::Instant::now());
        while !seen.contains(text) {
            let message = self
                .socket
                .read()
                .ok()
                .filter(|_| started.elapsed() < wait_timeout());
            let message = message.unwrap_or_else(|| panic!("expected {text:?} in {seen:?}"));
            seen += &String::from_utf8_lossy(&message.into_data());
        }
        seen
    }

    /// Ends the stream from this side. The server must answer, and not just hang up.
    #[track_caller]
    pub fn close(mut self) {
        self.socket.close(None).unwrap();
        while !self.socket.read().unwrap().is_close() {}
    }
}

pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut all = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    all.find(|condition| condition["type"] == kind)
        .unwrap_or(&Value::Null)
}

/// A VM that boots the fixture `guest-image`, behind masquerade.
pub fn virtual_machine(name: &str, strategy: &str) -> Value {
    let mut vm: Value = serde_saphyr::from_str(include_str!("vm.yaml")).unwrap();
    (vm["metadata"]["name"], vm["spec"]["runStrategy"]) = (json!(name), json!(strategy));
    vm
}
