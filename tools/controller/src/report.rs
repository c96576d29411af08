//! What `husk status --json` says of a VM, in KubeVirt's words.

use anyhow::Result;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::exec;
use crate::object::{Fields, Key, without_nulls};

/// The guest decides these, and they end up in etcd.
const MAX_TEXT_LEN: usize = 256;
const MAX_ADDRESSES: usize = 16;

/// One answer of `husk status`. What it has of the guest comes from the agent, and is not trusted.
#[derive(Clone)]
pub struct Report(Value);

impl Report {
    pub async fn fetch(cluster: &Cluster, pod: &Key) -> Result<Self> {
        let output = exec::husk(cluster, pod, &["status", "--json"]).await?;
        Ok(Self(serde_json::from_slice(&output.stdout)?))
    }

    /// Whether the guest is in this pod.
    pub fn has_started(&self) -> bool {
        matches!(self.0.text("/state"), "running" | "paused" | "stopping")
    }

    pub fn is_paused(&self) -> bool {
        self.0["state"] == "paused"
    }

    pub fn has_agent(&self) -> bool {
        self.0["agent"]["connected"] == true
    }

    pub fn has_drive(&self, id: &str) -> bool {
        self.0["disks"].get(id).is_some()
    }

    /// The parts that the VMM finds faulty, such as a disk that is full.
    pub fn faults(&self) -> String {
        let culprits = self
            .0
            .at("/health/culprits")
            .as_object()
            .into_iter()
            .flatten();
        Vec::from_iter(culprits.map(|(part, fault)| format!("{part}: {}", fault.text(""))))
            .join("; ")
    }

    /// The migration that the VM is part of, or last was.
    pub fn migration(&self) -> &Value {
        &self.0["migration"]
    }

    /// Drops what only the subresources show, since a report is kept for each VM.
    pub fn trimmed(mut self) -> Self {
        for field in [
            "/agent/commands",
            "/guest/filesystems",
            "/guest/users",
            "/disks",
        ] {
            self.0.set(field, Value::Null);
        }
        self
    }

    pub fn os(&self) -> Option<Value> {
        let os = self.0.pointer("/guest/os")?;
        let fields = [
            ("id", "id"),
            ("name", "name"),
            ("prettyName", "pretty-name"),
            ("version", "version"),
            ("versionId", "version-id"),
            ("kernelRelease", "kernel-release"),
            ("kernelVersion", "kernel-version"),
            ("machine", "machine"),
        ];
        Some(without_nulls(&Value::from_iter(
            fields.map(|(to, from)| (to, short_text(&os[from]))),
        )))
    }

    /// The interface at this place in the manifest: its MAC, and its name and addresses in the guest.
    pub fn interface(&self, index: usize) -> Value {
        let mac = self.0.text(&format!("/mac_addresses/eth{index}"));
        let mut interfaces = self.0.list("/guest/interfaces").iter();
        let seen = interfaces.find(|seen| seen.text("/hardware-address").eq_ignore_ascii_case(mac));
        let seen = seen.unwrap_or(&Value::Null);
        let addresses = seen
            .list("/ip-addresses")
            .iter()
            .map(|address| address.text("/ip-address"));
        let addresses = addresses
            .filter(|text| text.parse::<std::net::IpAddr>().is_ok() && !text.starts_with("fe80:"));
        json!({
            "mac": Some(mac).filter(|mac| !mac.is_empty()),
            "interfaceName": short_text(&seen["name"]),
            "ipAddresses": Vec::from_iter(addresses.take(MAX_ADDRESSES)),
            "infoSource": if seen.is_null() { "domain" } else { "domain, guest-agent" },
        })
    }

    pub fn users(&self) -> Vec<Value> {
        let user = |user: &Value| json!({"userName": user["user"], "domain": user["domain"], "loginTime": user["login-time"]});
        self.0.list("/guest/users").iter().map(user).collect()
    }

    pub fn filesystems(&self) -> Vec<Value> {
        let disk = |disk: &Value| json!({"serial": disk["serial"], "busType": disk["bus-type"]});
        let filesystem = |found: &Value| {
            json!({
                "diskName": found["name"],
                "mountPoint": found["mountpoint"],
                "fileSystemType": found["type"],
                "usedBytes": found["used-bytes"],
                "totalBytes": found["total-bytes"],
                "disk": Vec::from_iter(found.list("/disk").iter().map(disk)),
            })
        };
        self.0
            .list("/guest/filesystems")
            .iter()
            .map(filesystem)
            .collect()
    }

    /// KubeVirt's `VirtualMachineInstanceGuestAgentInfo`.
    pub fn guest_info(&self) -> Value {
        let commands = [
            ("/agent/commands", true),
            ("/agent/disabled_commands", false),
        ]
        .map(|(list, enabled)| {
            Vec::from_iter(
                self.0
                    .list(list)
                    .iter()
                    .map(|name| json!({"name": name, "enabled": enabled})),
            )
        });
        let zone = self.0.at("/guest/timezone");
        json!({
            "guestAgentVersion": self.0["agent"]["version"],
            "supportedCommands": commands.concat(),
            "hostname": self.0.at("/guest/host_name/host-name"),
            "os": self.os(),
            "timezone": zone["offset"].as_i64().map(|offset| format!("{}, {offset}", zone.text("/zone"))),
            "userList": self.users(),
            "fsInfo": {"disks": self.filesystems()},
        })
    }
}

fn short_text(value: &Value) -> Option<&str> {
    value
        .as_str()
        .map(|text| &text[..text.floor_char_boundary(MAX_TEXT_LEN)])
}
