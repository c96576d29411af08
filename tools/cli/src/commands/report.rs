//! `husk status`, `list`, `metrics` and `events`.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader};
use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use client::agent_route;
use protocol::api::AgentStatus;
use runner::facts::Facts;
use runner::record::{self, Record};
use runner::registry::{self, State, Vm};
use runner::text::sanitize;
use runner::{migration, resize};
use serde::Serialize;
use serde_json::{Map, Value};
use spec::{Health, MigrationStatus, VmConfig};

use crate::target::Target;
use crate::terminal::print;

/// A silent agent should not keep the rest of the report waiting.
const AGENT_TIMEOUT: Duration = Duration::from_secs(5);
const API_TIMEOUT: Duration = Duration::from_secs(15);

/// The flag that chooses between text and JSON.
#[derive(clap::Args)]
struct JsonFlag {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The arguments of `husk list`.
#[derive(clap::Args)]
pub struct List {
    /// Show also the detached VMs that have ended
    #[arg(long, short)]
    all: bool,
    #[command(flatten)]
    format: JsonFlag,
}

/// The arguments of the commands that report on one VM.
#[derive(clap::Args)]
pub struct Query {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: JsonFlag,
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(print(serde_json::to_string_pretty(value)? + "\n")?)
}

/// One row of `husk list`.
#[derive(Serialize)]
struct Summary {
    name: String,
    state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_status: Option<u8>,
    /// The process id of `husk run`.
    pid: Option<i32>,
    uptime_s: Option<u64>,
    vcpus: Option<u8>,
    /// With what has been plugged since the boot.
    memory_mib: Option<u64>,
    #[serde(skip)]
    config: Option<VmConfig>,
}

impl Summary {
    fn of(vm: &Vm) -> Self {
        let state = vm.state();
        let answers = !matches!(
            state,
            State::Starting | State::Incoming | State::NotAnswering
        );
        let api = vm.api.with_timeout(API_TIMEOUT);
        let config = answers
            .then(|| api.get::<VmConfig>("/vm/config").ok())
            .flatten();
        Self {
            name: vm.name.clone(),
            state,
            exit_status: None,
            pid: vm.pid(),
            uptime_s: vm
                .started()
                .and_then(|time| time.elapsed().ok())
                .map(|time| time.as_secs()),
            vcpus: config.as_ref().map(|config| config.machine.vcpu_count),
            memory_mib: config
                .as_ref()
                .and_then(|config| resize::memory_mib(&api, config).ok()),
            config,
        }
    }

    /// Gives `None` for a VM that has not ended.
    fn of_ended(record: Record) -> Option<Self> {
        Some(Self {
            exit_status: Some(record.exit_status()?),
            name: record.name,
            state: State::Exited,
            pid: None,
            uptime_s: None,
            vcpus: None,
            memory_mib: None,
            config: None,
        })
    }

    fn cells(&self) -> [String; 6] {
        let uptime = |seconds| humantime::format_duration(Duration::from_secs(seconds)).to_string();
        [
            Some(self.name.clone()),
            Some(match self.exit_status {
                Some(status) => format!("{} ({status})", self.state),
                None => self.state.to_string(),
            }),
            self.vcpus.map(|count| count.to_string()),
            self.memory_mib.map(|size| format!("{size} MiB")),
            self.uptime_s.map(uptime),
            self.pid.map(|pid| pid.to_string()),
        ]
        .map(|cell| cell.unwrap_or("-".into()))
    }
}

const HEADINGS: [&str; 6] = ["Name", "State", "vCPUs", "Memory", "Uptime", "PID"];

pub fn list(List { all, format }: List) -> Result<()> {
    let mut vms: Vec<_> = registry::list()?.iter().map(Summary::of).collect();
    if all {
        for ended in record::list()?.into_iter().filter_map(Summary::of_ended) {
            vms.retain(|vm| vm.name != ended.name);
            vms.push(ended);
        }
    }
    if format.json {
        return print_json(&vms);
    }
    let rows = [HEADINGS.map(str::to_uppercase)]
        .into_iter()
        .chain(vms.iter().map(Summary::cells));
    print_table(&rows.collect::<Vec<_>>())
}

/// All that `husk status` shows.
#[derive(Serialize)]
struct Status {
    #[serde(flatten)]
    summary: Summary,
    /// By id, the name of the top image of each disk, and of the tap of each interface.
    disks: BTreeMap<String, String>,
    /// The tag of each shared folder.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    shares: BTreeMap<String, String>,
    interfaces: BTreeMap<String, String>,
    mac_addresses: BTreeMap<String, spec::MacAddress>,
    /// Where others reach the guest. Under masquerade these are the pod's, and not the guest's own.
    addresses: Vec<IpAddr>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    published_ports: Vec<String>,
    health: Option<Health>,
    agent: Option<AgentStatus>,
    guest: Option<Value>,
    /// The latest one.
    #[serde(skip_serializing_if = "Option::is_none")]
    migration: Option<MigrationStatus>,
}

pub fn status(Query { target, format }: Query) -> Result<()> {
    let vm = target.find()?;
    let api = vm.api.with_timeout(API_TIMEOUT);
    let mut summary = Summary::of(&vm);
    let config = summary.config.take().unwrap_or_default();
    let (drives, interfaces) = (
        config.drives.into_iter(),
        config.network_interfaces.into_iter(),
    );
    let facts = Facts::of(&vm);
    let mut status = Status {
        summary,
        disks: drives
            .map(|drive| {
                (
                    drive.drive_id,
                    drive.path_on_host.or(drive.socket).unwrap_or_default(),
                )
            })
            .collect(),
        shares: (config.filesystems.into_iter())
            .map(|fs| (fs.fs_id, fs.tag))
            .collect(),
        mac_addresses: (interfaces.clone())
            .filter_map(|net| Some((net.iface_id, net.guest_mac?)))
            .collect(),
        interfaces: interfaces
            .map(|net| (net.iface_id, net.host_dev_name))
            .collect(),
        addresses: Vec::new(),
        published_ports: facts.published_ports,
        health: None,
        agent: None,
        guest: None,
        migration: None,
    };
    for (id, address) in facts.addresses {
        let is_attached = status.interfaces.contains_key(&id);
        status.addresses.extend(is_attached.then_some(address));
    }
    if status.summary.state == State::NotAnswering && !vm.is_locked() {
        api.state()?;
    }
    if !matches!(status.summary.state, State::Starting | State::NotAnswering) {
        status.migration = migration::status(&api);
    }
    if status.summary.vcpus.is_some() {
        status.health = api
            .request("GET", "/health")
            .send()
            .and_then(|response| response.json())
            .ok();
        status.agent = api.get(&agent_route("", AGENT_TIMEOUT, &[])).ok();
    }
    if status.agent.as_ref().is_some_and(|agent| agent.connected) {
        status.guest = api.get(&agent_route("/info", AGENT_TIMEOUT, &[])).ok();
    }
    if format.json {
        return print_json(&status);
    }
    let mut rows: Vec<_> = HEADINGS
        .into_iter()
        .zip(status.summary.cells().map(Some))
        .collect();
    for (heading, devices) in [
        ("Disk", status.disks),
        ("Share", status.shares),
        ("Interface", status.interfaces),
    ] {
        let row = |(id, source)| (heading, Some(format!("{id} ({source})")));
        rows.extend(devices.into_iter().map(row));
    }
    let reached_at = Vec::from_iter(status.addresses.iter().map(IpAddr::to_string)).join(" ");
    rows.push((
        "Reached at",
        Some(reached_at).filter(|text| !text.is_empty()),
    ));
    rows.extend((status.published_ports.into_iter()).map(|port| ("Port", Some(port))));
    rows.push(("Health", status.health.map(describe_health)));
    rows.push((
        "Migration",
        status.migration.as_ref().map(migration::describe),
    ));
    rows.push(("Agent", status.agent.map(describe_agent)));
    let guest = status.guest.unwrap_or_default();
    let text = |pointer| {
        guest
            .pointer(pointer)
            .and_then(Value::as_str)
            .map(String::from)
    };
    rows.push(("Host name", text("/host_name/host-name")));
    rows.push(("System", text("/os/pretty-name")));
    rows.push(("Kernel", text("/os/kernel-release")));
    rows.push(("Addresses", addresses(&guest["interfaces"])));
    let row =
        |(heading, value): (&str, Option<String>)| Some([format!("{heading}:"), sanitize(&value?)]);
    print_table(&rows.into_iter().filter_map(row).collect::<Vec<_>>())
}

fn describe_health(health: Health) -> String {
    let culprits: Vec<_> = health
        .culprits
        .iter()
        .map(|(part, fault)| format!("{part}: {fault}"))
        .collect();
    if health.healthy {
        "good".into()
    } else {
        culprits.join("; ")
    }
}

fn describe_agent(
    AgentStatus {
        reason,
        agent,
        version,
        ..
    }: AgentStatus,
) -> String {
    let name = agent.unwrap_or("connected".into());
    reason.unwrap_or_else(|| format!("{name} {}", version.unwrap_or_default()))
}

/// The addresses in the agent's list of interfaces, except loopback's.
fn addresses(interfaces: &Value) -> Option<String> {
    let external = interfaces
        .as_array()?
        .iter()
        .filter(|interface| interface["name"] != "lo");
    let all = external
        .filter_map(|interface| interface["ip-addresses"].as_array())
        .flatten();
    let texts: Vec<_> = all
        .filter_map(|address| address["ip-address"].as_str())
        .collect();
    (!texts.is_empty()).then(|| texts.join(" "))
}

fn print_table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0) + 2;
    for row in rows {
        let cells = row
            .iter()
            .enumerate()
            .map(|(column, cell)| format!("{cell:0$}", width(column)));
        print(format!("{}\n", cells.collect::<String>().trim_end()))?;
    }
    Ok(())
}

pub fn metrics(target: &Target) -> Result<()> {
    let api = target.find()?.api.with_timeout(API_TIMEOUT);
    let body = api.request("GET", "/metrics").call()?.body();
    Ok(print(io::read_to_string(body)?)?)
}

/// Reads the lines as plain JSON, so the events of a later VMM show too.
pub fn events(Query { target, format }: Query) -> Result<()> {
    let body = target.find()?.api.request("GET", "/events").call()?.body();
    for line in BufReader::new(body).lines().map_while(Result::ok) {
        if format.json {
            print(line + "\n")?;
            continue;
        }
        let mut fields: Map<String, Value> = serde_json::from_str(&line)?;
        let mut take = |name| fields.remove(name).unwrap_or_default();
        let time = UNIX_EPOCH + Duration::from_millis(take("time_ms").as_u64().unwrap_or(0));
        let (time, event) = (humantime::format_rfc3339_millis(time), take("event"));
        let details: String = fields
            .iter()
            .map(|(name, value)| format!(" {name}={value}"))
            .collect();
        print(format!(
            "{time} {}{details}\n",
            event.as_str().unwrap_or_default()
        ))?;
    }
    Ok(())
}
