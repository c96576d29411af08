//! The table of commands, and the loop that serves them.

mod clock;
mod credentials;
mod exec;
mod files;
mod forward;
mod freeze;
mod info;
mod network;
mod power;
mod share;
mod stream;
mod transfer;

use std::io;
use std::sync::RwLock;

use protocol::command::{self, AgentInfo, Command, CommandInfo, Empty};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::connection::Connection;
use crate::error::{Error, Result};

/// The state that all connections share. The host may open a file on one and read it on another.
pub struct Agent {
    disabled: Vec<String>,
    under_init: bool,
    files: files::OpenFiles,
    processes: exec::ExecProcesses,
    freezer: freeze::Freezer,
    /// Read-locked by every command that is streaming.
    pub streams: RwLock<()>,
}

impl Agent {
    pub fn new(disabled: Vec<String>, under_init: bool) -> Self {
        let (files, processes, freezer, streams) = Default::default();
        Self {
            disabled,
            under_init,
            files,
            processes,
            freezer,
            streams,
        }
    }

    /// Why the command may not run now, if it may not.
    fn disabled_reason(&self, name: &str) -> Option<&'static str> {
        // Forbidding a command of the QEMU guest agent also forbids our own commands that do the same.
        let stock: &[&str] = match name {
            command::ExecStream::NAME => &[command::Exec::NAME],
            command::Download::NAME | command::DownloadArchive::NAME => &[
                command::FileOpen::NAME,
                command::FileRead::NAME,
                command::Download::NAME,
            ],
            command::Upload::NAME | command::UploadArchive::NAME => &[
                command::FileOpen::NAME,
                command::FileWrite::NAME,
                command::Upload::NAME,
            ],
            command::AddAuthorizedKeys::NAME | command::SetUserPassword::NAME => {
                &[command::FileOpen::NAME, command::FileWrite::NAME]
            }
            _ => &[],
        };
        if self
            .disabled
            .iter()
            .any(|disabled| disabled == name || stock.contains(&&**disabled))
        {
            Some("the agent's options forbid it")
        } else if self.freezer.forbids(name) {
            Some("the file systems are frozen")
        } else {
            None
        }
    }
}

/// A command that the agent knows, and its handler.
pub struct CommandEntry {
    name: &'static str,
    /// An error ends the connection.
    run: fn(&Agent, Value, &mut Connection) -> io::Result<()>,
}

/// `$how` is one of the functions below, which differ in how they reply.
macro_rules! entry {
    ($how:ident $command:ty, $handler:expr) => {
        CommandEntry {
            name: <$command>::NAME,
            run: |agent, arguments, connection| {
                $how::<$command, _>(agent, arguments, connection, $handler)
            },
        }
    };
}

const COMMANDS: &[CommandEntry] = &[
    entry!(plain command::Sync, |_, sync| Ok(sync.id)),
    entry!(delimited command::SyncDelimited, |_, sync| Ok(sync.id)),
    entry!(plain command::Ping, |_, _| Ok(Empty {})),
    entry!(plain command::Info, |agent, _| Ok(agent_info(agent))),
    entry!(silent command::Shutdown, power::shutdown),
    entry!(plain command::Exec, |agent, exec| agent.processes.start(exec)),
    entry!(plain command::ExecStatus, |agent, status| agent.processes.status(status.pid)),
    entry!(plain command::FileOpen, |agent, open| agent.files.open(open)),
    entry!(plain command::FileClose, |agent, close| agent.files.close(close.handle)),
    entry!(plain command::FileRead, |agent, read| agent.files.read(read)),
    entry!(plain command::FileWrite, |agent, write| agent.files.write(write)),
    entry!(plain command::FileSeek, |agent, seek| agent.files.seek(seek)),
    entry!(plain command::FileFlush, |agent, flush| agent.files.flush(flush.handle)),
    entry!(plain command::FreezeStatus, |agent, _| Ok(agent.freezer.state())),
    entry!(plain command::Freeze, |agent, _| agent.freezer.freeze(None)),
    entry!(plain command::FreezeList, |agent, list| agent.freezer.freeze(list.mountpoints)),
    entry!(plain command::Thaw, |agent, _| agent.freezer.thaw()),
    entry!(plain command::AddAuthorizedKeys, |_, keys| credentials::add_authorized_keys(keys)),
    entry!(plain command::SetUserPassword, |_, password| credentials::set_password(password)),
    entry!(plain command::GetTime, |_, _| Ok(clock::now())),
    entry!(plain command::SetTime, |_, set| clock::set(set.time)),
    entry!(plain command::GetTimezone, |_, _| clock::zone()),
    entry!(plain command::GetOsInfo, |_, _| Ok(info::os())),
    entry!(plain command::GetHostName, |_, _| Ok(info::host_name())),
    entry!(plain command::GetFilesystems, |_, _| info::filesystems()),
    entry!(plain command::GetUsers, |_, _| Ok(info::users())),
    entry!(plain command::GetInterfaces, |_, _| network::interfaces()),
    entry!(plain protocol::network::NetworkSettings, |_, settings| network::configure(&settings)),
    entry!(plain command::MountShare, |_, share| share::mount(&share)),
    entry!(stream command::ExecStream, stream::start),
    entry!(stream command::Download, transfer::download),
    entry!(stream command::Upload, transfer::upload),
    entry!(stream command::DownloadArchive, transfer::download_archive),
    entry!(stream command::UploadArchive, transfer::upload_archive),
    entry!(stream command::ForwardTcp, forward::connect),
];

pub fn find(name: &str) -> Option<&'static CommandEntry> {
    COMMANDS.iter().find(|entry| entry.name == name)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    execute: String,
    #[serde(default)]
    arguments: Map<String, Value>,
    id: Option<Value>,
}

/// Serves requests until the connection ends.
pub fn serve(agent: &Agent, mut connection: Connection) -> io::Result<()> {
    loop {
        connection.request_id = None;
        let request = serde_json::from_slice(&connection.read_request()?);
        let request = request.map_err(|error| Error::new(format!("bad request: {error}")));
        let found = request.and_then(
            |Request {
                 execute: name,
                 arguments,
                 id,
             }| {
                connection.request_id = id;
                // Clients tell these two cases apart by the wording of the QEMU guest agent's messages.
                let unknown =
                    || Error::command_not_found(format!("The command {name} has not been found"));
                let entry = find(&name).ok_or_else(unknown)?;
                match agent.disabled_reason(&name) {
                    Some(why) => Err(Error::command_not_found(format!(
                        "Command {name} has been disabled: {why}"
                    ))),
                    None => Ok((entry, arguments)),
                }
            },
        );
        match found {
            Ok((entry, arguments)) => (entry.run)(agent, arguments.into(), &mut connection)?,
            Err(error) => connection.reply(Err::<(), _>(error))?,
        }
    }
}

fn parse<C: Command>(arguments: Value) -> Result<C> {
    serde_json::from_value(arguments)
        .map_err(|error| Error::new(format!("bad arguments for {}: {error}", C::NAME)))
}

fn plain<C: Command, H: Fn(&Agent, C) -> Result<C::Reply>>(
    agent: &Agent,
    arguments: Value,
    connection: &mut Connection,
    handler: H,
) -> io::Result<()> {
    connection.reply(parse(arguments).and_then(|command| handler(agent, command)))
}

fn delimited<C: Command, H: Fn(&Agent, C) -> Result<C::Reply>>(
    agent: &Agent,
    arguments: Value,
    connection: &mut Connection,
    handler: H,
) -> io::Result<()> {
    connection.writer.write_all(&[protocol::SENTINEL])?;
    plain(agent, arguments, connection, handler)
}

fn silent<C: Command, H: Fn(&Agent, C) -> Result<()>>(
    agent: &Agent,
    arguments: Value,
    connection: &mut Connection,
    handler: H,
) -> io::Result<()> {
    let outcome = parse(arguments).and_then(|command| handler(agent, command));
    if outcome.is_err() {
        connection.reply(outcome)
    } else {
        Ok(())
    }
}

/// The part of a streaming command that follows its reply.
type StreamHandler = Box<dyn FnOnce(&Agent, &mut Connection) -> io::Result<()>>;

fn stream<C: Command, H: Fn(C) -> Result<(C::Reply, StreamHandler)>>(
    agent: &Agent,
    arguments: Value,
    connection: &mut Connection,
    handler: H,
) -> io::Result<()> {
    connection.skip_newline()?;
    match parse(arguments).and_then(handler) {
        Ok((reply, stream)) => {
            // If the host has gone, the stream finds that out too, and cleans up.
            let _ = connection.reply(Ok(reply));
            stream(agent, connection)?;
            Err(io::ErrorKind::UnexpectedEof.into())
        }
        Err(error) => connection.reply(Err::<(), _>(error)),
    }
}

fn agent_info(agent: &Agent) -> AgentInfo {
    let describe = |entry: &CommandEntry| CommandInfo {
        name: entry.name.into(),
        enabled: agent.disabled_reason(entry.name).is_none(),
        success_response: entry.name != command::Shutdown::NAME,
    };
    let version = env!("CARGO_PKG_VERSION").into();
    AgentInfo {
        version,
        supported_commands: COMMANDS.iter().map(describe).collect(),
    }
}
