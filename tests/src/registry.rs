//! Docker's registry, for a test to pull from.

use std::fs;
use std::net::TcpStream;

use crate::{Husk, Process, Value, fixture, json, wait_until};

/// A registry on port 5000 of the current network namespace. It keeps its blobs in `registry/`.
pub struct Registry {
    _server: Process,
}

impl Registry {
    /// `auth` and `tls` are those sections of its configuration, or null.
    pub fn start(husk: &Husk, auth: Value, tls: Value) -> Self {
        let mut config = json!({
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": true}},
            "storage": {"filesystem": {"rootdirectory": husk.path("registry")}},
            "http": {"addr": ":5000", "tls": tls},
        });
        if !auth.is_null() {
            config["auth"] = auth;
        }
        fs::write(husk.path("registry.yaml"), config.to_string()).unwrap();
        let program = fixture("registry/docker-registry");
        let server = husk.spawn(&format!("{} serve registry.yaml", program.display()));
        wait_until("the registry", || {
            TcpStream::connect("127.0.0.1:5000").is_ok()
        });
        Self { _server: server }
    }
}
