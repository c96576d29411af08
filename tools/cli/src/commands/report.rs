//! `husk status`, `list` and `events`.

use std::io::{BufRead, BufReader};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use protocol::api::AgentStatus;
use serde::Serialize;
use serde_json::{Map, Value};
use spec::{Health, MachineConfig};

use crate::api::agent_route;
use crate::registry::{self, State, Target, Vm};
use crate::terminal::{print, printable};

/// A silent agent should not keep the rest of the report waiting.
const AGENT_TIMEOUT: Duration = Duration::from_secs(5);
const API_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct Query {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(print(serde_json::to_string_pretty(value)? + "\n")?)
}

#[derive(Serialize)]
struct Summary {
    name: String,
    state: State,
    /// Of `husk run`.
    pid: Option<i32>,
    uptime_s: Option<u64>,
    vcpus: Option<u8>,
    memory_mib: Option<u64>,
}

impl Summary {
    fn of(vm: &Vm) -> Self {
        let state = vm.state();
        let answers = !matches!(state, State::Starting | State::NotAnswering);
        let ask = || {
            vm.api
                .with_timeout(API_TIMEOUT)
                .get::<MachineConfig>("/machine-config")
                .ok()
        };
        let machine = answers.then(ask).flatten();
        Self {
            name: vm.name.clone(),
            state,
            pid: vm.pid(),
            uptime_s: vm
                .started()
                .and_then(|time| time.elapsed().ok())
                .map(|time| time.as_secs()),
            vcpus: machine.as_ref().map(|machine| machine.vcpu_count),
            memory_mib: machine.map(|machine| machine.mem_size_mib),
        }
    }

    fn cells(&self) -> [String; 6] {
        let uptime = |seconds| humantime::format_duration(Duration::from_secs(seconds)).to_string();
        [
            Some(self.name.clone()),
            Some(self.state.to_string()),
            self.vcpus.map(|count| count.to_string()),
            self.memory_mib.map(|size| format!("{size} MiB")),
            self.uptime_s.map(uptime),
            self.pid.map(|pid| pid.to_string()),
        ]
        .map(|cell| cell.unwrap_or("-".into()))
    }
}

const HEADINGS: [&str; 6] = ["Name", "State", "vCPUs", "Memory", "Uptime", "PID"];

pub fn list(format: Format) -> Result<()> {
    let vms: Vec<_> = registry::list()?.iter().map(Summary::of).collect();
    if format.json {
        return print_json(&vms);
    }
    let rows = [HEADINGS.map(str::to_uppercase)]
        .into_iter()
        .chain(vms.iter().map(Summary::cells));
    print_table(&rows.collect::<Vec<_>>())
}

#[derive(Serialize)]
struct Status {
    #[serde(flatten)]
    summary: Summary,
    health: Option<Health>,
    agent: Option<AgentStatus>,
    guest: Option<Value>,
}

pub fn status(Query { target, format }: Query) -> Result<()> {
    let vm = target.find()?;
    let api = vm.api.with_timeout(API_TIMEOUT);
    let mut status = Status {
        summary: Summary::of(&vm),
        health: None,
        agent: None,
        guest: None,
    };
    if status.summary.state == State::NotAnswering && !vm.is_held() {
        api.state()?;
    }
    if status.summary.vcpus.is_some() {
        status.health = api
            .fetch("/health")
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
    rows.push(("Health", status.health.map(describe_health)));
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
    let row = |(heading, value): (&str, Option<String>)| {
        Some([format!("{heading}:"), printable(&value?)])
    };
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

fn addresses(interfaces: &Value) -> Option<String> {
    let outward = interfaces
        .as_array()?
        .iter()
        .filter(|interface| interface["name"] != "lo");
    let all = outward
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

/// Reads the lines as plain JSON, so the events of a later VMM show too.
pub fn events(Query { target, format }: Query) -> Result<()> {
    let body = target.find()?.api.fetch("/events")?.accepted()?.body();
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
