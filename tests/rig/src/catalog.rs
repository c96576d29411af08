//! A recipe for each kind of device.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};

use devices::disk::{Image, Layer};
use devices::mmds::{Stack, Store};
use devices::virtio::balloon::Balloon;
use devices::virtio::block::Block;
use devices::virtio::console::{Console, Endpoint, Port};
use devices::virtio::fs::{Fs, FsSocket};
use devices::virtio::mem::Mem;
use devices::virtio::net::{Net, TapQueue};
use devices::virtio::pmem::Pmem;
use devices::virtio::rng::Rng;
use devices::virtio::scsi::Scsi;
use devices::virtio::tablet::Tablet;
use devices::virtio::vsock::Vsock;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::Recipe;
use crate::rig::{HOTPLUG, ID};
use crate::vsock::GUEST_CID;

/// The console's port that has no endpoint, as the guest agent's has none.
pub const INNER_PORT: &str = "inner";

macro_rules! recipe {
    (|$context:ident, $saved:ident| $device:expr) => {
        Box::new(move |$context, saved| {
            let $saved = devices::state::restored(saved, ID)?;
            Ok(Box::new($device?))
        })
    };
}

/// A file in memory.
pub fn file_with(bytes: &[u8]) -> File {
    let mut file = File::from(memfd_create(c"rig", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    file
}

/// A non-blocking listener, at an abstract address of the kernel's choosing.
pub fn listener() -> UnixListener {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).unwrap();
    net::bind(&socket, &SocketAddrUnix::new_unnamed()).unwrap();
    net::listen(&socket, 128).unwrap();
    socket.into()
}

/// `file` as the image of that drive.
pub fn image(file: &File, config: &spec::Drive) -> io::Result<Image> {
    let layer = Layer {
        name: "disk".into(),
        file: file.try_clone()?,
        format: config.format,
        data_file: None,
    };
    Image::open(vec![layer], !config.read_only(), false)
}

pub fn block(file: File, config: spec::Drive) -> Recipe {
    recipe!(|context, saved| Block::new(context, &config, image(&file, &config)?, saved))
}

pub fn scsi(file: File, config: spec::Drive) -> Recipe {
    recipe!(|context, saved| Scsi::new(context, &config, image(&file, &config)?, saved))
}

/// `connect` reaches a new back end each time. The rig needs shared memory.
pub fn fs(connect: impl Fn() -> io::Result<UnixStream> + 'static) -> Recipe {
    recipe!(|context, saved| {
        let (stream, is_new) = (connect()?, true);
        let config = spec::Filesystem::default();
        Fs::new(context, &config, FsSocket { stream, is_new }, saved)
    })
}

pub fn net(tap: File, metadata: Option<(Store, spec::MmdsConfig)>) -> Recipe {
    let metadata = metadata.map(|(store, config)| (Arc::new(Mutex::new(store)), config));
    recipe!(|context, saved| {
        let (tap, vhost) = (tap.try_clone()?, None);
        let stack = metadata
            .as_ref()
            .map(|(store, config)| Stack::new(store.clone(), config));
        let config = spec::NetworkInterface::default();
        Net::new(
            context,
            &config,
            vec![TapQueue { tap, vhost }],
            stack,
            saved,
        )
    })
}

/// Also gives the host's end, non-blocking, of each connection that the guest opens. Nothing
/// listens on port 0.
pub fn vsock(listener: UnixListener) -> (Recipe, Receiver<UnixStream>) {
    let (accept, accepted) = mpsc::channel();
    let dial = move |port| {
        if port == 0 {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let (inner, outer) = UnixStream::pair()?;
        outer.set_nonblocking(true)?;
        accept.send(outer).map_err(io::Error::other)?;
        Ok(inner)
    };
    let recipe: Recipe = recipe!(|context, saved| {
        let dial = Box::new(dial.clone());
        Vsock::new(context, GUEST_CID, listener.try_clone()?, dial, saved)
    });
    (recipe, accepted)
}

/// A terminal on `listener`, a port on a file, and [`INNER_PORT`].
pub fn console(listener: UnixListener) -> Recipe {
    let port = |name: Option<&str>, endpoint| {
        let config = spec::ConsolePort {
            name: name.map(Into::into),
            console: name.is_none(),
            ..Default::default()
        };
        Port::new(&config, endpoint)
    };
    recipe!(|context, saved| {
        let ports = vec![
            port(None, Endpoint::Socket(listener.try_clone()?)),
            port(Some("log"), Endpoint::File(file_with(b""))),
            port(Some(INNER_PORT), Endpoint::None),
        ];
        Console::new(context, ports, saved)
    })
}

pub fn rng() -> Recipe {
    Box::new(|context, _| Ok(Box::new(Rng::new(context, &spec::Entropy::default())?)))
}

pub fn balloon() -> Recipe {
    let config = spec::Balloon {
        stats_polling_interval_s: 1,
        free_page_reporting: true,
        ..Default::default()
    };
    recipe!(|context, saved| Balloon::new(context, config, saved))
}

/// The guest is asked to plug half of it.
pub fn mem() -> Recipe {
    let config = spec::MemoryHotplug {
        total_size_mib: ((HOTPLUG.end - HOTPLUG.start) >> 20) as u32,
        slot_size_mib: 4,
        block_size_mib: 2,
    };
    recipe!(|context, saved| {
        let is_new = Option::is_none(&saved);
        let mem = Mem::new(
            context,
            config,
            HOTPLUG.start,
            Box::new(|_, _| Ok(())),
            saved,
        )?;
        if is_new {
            mem.request(config.total_size_mib / 2)?;
        }
        io::Result::Ok(mem)
    })
}

pub fn pmem() -> Recipe {
    recipe!(|context, saved| {
        let (config, file) = (spec::Pmem::default(), file_with(&[0; 4096]));
        Pmem::new(context, &config, file, 1 << 30..(1 << 30) + 4096, saved)
    })
}

pub fn tablet() -> Recipe {
    recipe!(|context, saved| Tablet::new(context, saved))
}
