//! `husk port-forward`

use std::io::Write;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::thread;

use anyhow::{Context, Result, bail};
use client::{AGENT_TIMEOUT, Client, agent_route};
use protocol::api::{AgentStatus, FORWARD_UPGRADE};
use protocol::command::{Command, ForwardTcp};

use crate::target::Target;
use crate::terminal;

/// The arguments of `husk port-forward`.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// The local address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    address: IpAddr,
    /// Ports such as 80, 8080:80, or :80 for any free local port
    #[arg(required = true, value_name = "[LOCAL:]GUEST", value_parser = parse_ports)]
    ports: Vec<(u16, u16)>,
}

fn parse_ports(text: &str) -> Result<(u16, u16), String> {
    let (local, guest) = text.split_once(':').unwrap_or((text, text));
    match (
        if local.is_empty() {
            Ok(0)
        } else {
            local.parse()
        },
        guest.parse(),
    ) {
        (Ok(local), Ok(guest @ 1..)) => Ok((local, guest)),
        _ => Err("ports are numbers from 1 to 65535, as in 8080:80".into()),
    }
}

pub fn run(options: Options) -> Result<()> {
    let vm = options.target.find_set_up()?;
    let events = vm.api.events()?;
    let agent: AgentStatus = vm.api.get(&agent_route("", AGENT_TIMEOUT, &[]))?;
    let lists = |commands: &[String]| commands.iter().any(|name| name == ForwardTcp::NAME);
    match agent.reason {
        Some(reason) => bail!("{reason}"),
        None if lists(&agent.disabled_commands) => bail!("the guest agent has disabled forwarding"),
        None if !lists(&agent.commands) => bail!("forwarding needs husk-agent in the guest"),
        None => {}
    }
    for (local, port) in options.ports {
        let listener = TcpListener::bind((options.address, local))
            .with_context(|| format!("cannot listen on port {local} of {}", options.address))?;
        terminal::print(format!(
            "Forwarding from {} -> {port}\n",
            listener.local_addr()?
        ))?;
        let api = vm.api.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let api = api.clone();
                let report = |error| log::error!("{error:#}");
                thread::spawn(move || forward(&api, client, port).map_err(report));
            }
        });
    }
    events.for_each(drop);
    bail!("{} has ended", vm.name)
}

fn forward(api: &Client, mut client: TcpStream, port: u16) -> Result<()> {
    let target = agent_route("/forward", AGENT_TIMEOUT, &[]);
    let guest = api.upgrade(
        &target,
        FORWARD_UPGRADE,
        &ForwardTcp {
            address: None,
            port,
        },
    )?;
    client.set_nodelay(true)?;
    client.write_all(guest.buffer())?;
    Ok(protocol::relay(client, guest.get_ref())?)
}
