//! `husk-forward-tcp`: joins the host's connection to a TCP connection inside the guest.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::time::Duration;

use protocol::command::{Empty, ForwardTcp};

use super::StreamHandler;
use crate::error::{Context, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub fn connect(ForwardTcp { address, port }: ForwardTcp) -> Result<(Empty, StreamHandler)> {
    let connect = |address: IpAddr| {
        let target = SocketAddr::new(address, port);
        TcpStream::connect_timeout(&target, CONNECT_TIMEOUT).context(format!("connect to {target}"))
    };
    let mut tcp = match address {
        Some(address) => connect(address)?,
        None => connect(Ipv4Addr::LOCALHOST.into())
            .or_else(|error| connect(Ipv6Addr::LOCALHOST.into()).map_err(|_| error))?,
    };
    let stream: StreamHandler = Box::new(move |_, connection| {
        tcp.set_nodelay(true)?;
        tcp.write_all(connection.reader.buffer())?;
        protocol::relay(connection.reader.get_ref(), tcp)
    });
    Ok((Empty {}, stream))
}
