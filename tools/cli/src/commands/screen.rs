//! `husk vnc` and `husk screenshot`

use std::io::{self, Read};
use std::net::{IpAddr, TcpListener};
use std::path::PathBuf;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use runner::registry::{VNC_SOCKET, Vm};

use crate::target::Target;
use crate::{stdio, terminal};

/// Viewers call this port display 0.
const FIRST_VNC_PORT: u16 = 5900;

/// The arguments of `husk vnc`.
#[derive(clap::Args)]
pub struct Vnc {
    #[command(flatten)]
    target: Target,
    /// The local address to listen on. There is no password, so whoever reaches it has the screen
    #[arg(long, default_value = "127.0.0.1")]
    address: IpAddr,
    /// The local port [default: the first free one from 5900]
    #[arg(long, short)]
    port: Option<u16>,
    /// Serve one viewer on standard input and output, and listen on no port
    #[arg(long, conflicts_with_all = ["address", "port"])]
    stdio: bool,
}

/// The arguments of `husk screenshot`.
#[derive(clap::Args)]
pub struct Screenshot {
    #[command(flatten)]
    target: Target,
    /// Where the picture goes, as PNG; - is standard output
    #[arg(value_name = "FILE.png")]
    file: PathBuf,
}

fn find_with_screen(target: &Target) -> Result<Vm> {
    let vm = target.find()?;
    // A VM that is starting has no configuration yet.
    vm.settled_state();
    let config: spec::VmConfig = vm.api.get("/vm/config")?;
    ensure!(
        config.display.is_some(),
        "{} has no screen; start it with --display",
        vm.name
    );
    Ok(vm)
}

pub fn vnc(options: &Vnc) -> Result<()> {
    let vm = find_with_screen(&options.target)?;
    vm.file(VNC_SOCKET)?;
    if options.stdio {
        let (mut screen, mut output) = (vm.connect(VNC_SOCKET)?, stdio::STDOUT);
        terminal::forward_input(screen.try_clone()?);
        return Ok(io::copy(&mut screen, &mut output).map(drop)?);
    }
    let events = vm.api.events()?;
    let ports = (options.port).map_or(FIRST_VNC_PORT..=FIRST_VNC_PORT + 99, |port| port..=port);
    let addresses = Vec::from_iter(ports.map(|port| (options.address, port).into()));
    let listener = TcpListener::bind(&addresses[..])
        .with_context(|| format!("cannot listen on {}", addresses[0]))?;
    terminal::print(format!("vnc://{}\n", listener.local_addr()?))?;

    let name = vm.name.clone();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let screen = vm.connect(VNC_SOCKET);
            let forward = move || {
                client.set_nodelay(true)?;
                anyhow::Ok(protocol::relay(client, &screen?)?)
            };
            thread::spawn(|| forward().map_err(|error| log::error!("{error:#}")));
        }
    });
    events.for_each(drop);
    bail!("{name} has ended")
}

pub fn screenshot(Screenshot { target, file }: &Screenshot) -> Result<()> {
    let (vm, mut picture) = (find_with_screen(target)?, Vec::new());
    let response = vm.api.request("GET", "/display/screenshot").call()?;
    response.body().read_to_end(&mut picture)?;
    match file.to_str() {
        Some("-") => Ok(terminal::print(picture)?),
        _ => fs::write(file, picture).with_context(|| format!("cannot write {}", file.display())),
    }
}
