//! Opening taps and macvtaps, one descriptor for each queue pair.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use libc::{IFF_MULTI_QUEUE, IFF_NO_PI, IFF_TAP, IFF_TUN_EXCL, IFF_VNET_HDR};
use netlink::Link;
use rustix::fs::{self, CWD, FileType, Mode, OFlags};

use crate::root::mount_detached;
use crate::sys;

/// How long the tap of a VMM that has just been killed may take to go.
const TAP_RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// Makes a tap for a VMM. It fails with `ResourceBusy` if the name is taken.
pub fn create(name: &str, queue_pairs: u16) -> io::Result<Vec<OwnedFd>> {
    let flags = IFF_VNET_HDR | if queue_pairs > 1 { IFF_MULTI_QUEUE } else { 0 };
    let first = create_exclusively(name, flags);
    [first]
        .into_iter()
        .chain((1..queue_pairs).map(|_| open_tun(name, flags)))
        .collect()
}

/// Makes a tap that carries bare, complete frames.
pub fn create_plain(name: &str) -> io::Result<OwnedFd> {
    create_exclusively(name, 0)
}

/// Attaches to a tap or macvtap that is already there.
pub fn attach(link: &Link, queue_pairs: u16, privileged: bool) -> io::Result<Vec<OwnedFd>> {
    let queues = 0..queue_pairs;
    match link.kind.as_deref() {
        Some("tun") => {
            let open = |_| match open_tun(&link.name, IFF_VNET_HDR | IFF_MULTI_QUEUE) {
                // The flag has to match the one that the tap was made with.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput && queue_pairs == 1 => {
                    open_tun(&link.name, IFF_VNET_HDR)
                }
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                    Err(io::Error::other("it was not made with multi_queue"))
                }
                result => result,
            };
            queues.map(open).collect()
        }
        Some("macvtap" | "ipvtap") if privileged => {
            let folder = make_node(link)?;
            queues.map(|_| open(folder.as_fd(), "tap")).collect()
        }
        Some("macvtap" | "ipvtap") => queues
            .map(|_| open(CWD, &format!("/dev/tap{}", link.index)))
            .collect(),
        _ => Err(io::Error::other("it is neither a tap nor a macvtap")),
    }
}

fn create_exclusively(name: &str, flags: i32) -> io::Result<OwnedFd> {
    let deadline = Instant::now() + TAP_RELEASE_TIMEOUT;
    loop {
        match open_tun(name, flags | IFF_TUN_EXCL) {
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline =>
            {
                std::thread::sleep(Duration::from_millis(20));
            }
            result => return result,
        }
    }
}

fn open_tun(name: &str, flags: i32) -> io::Result<OwnedFd> {
    let tun = open(CWD, "/dev/net/tun")
        .map_err(|error| io::Error::new(error.kind(), format!("/dev/net/tun: {error}")))?;
    sys::attach_tap(tun.as_fd(), name, IFF_TAP | IFF_NO_PI | flags).map(|()| tun)
}

fn open(folder: BorrowedFd, path: &str) -> io::Result<OwnedFd> {
    Ok(fs::openat(
        folder,
        path,
        OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

/// Returns a private folder in which `tap` is the macvtap's device.
///
/// The host's `/dev/tapN` may belong to another namespace's link with the same index.
fn make_node(link: &Link) -> io::Result<OwnedFd> {
    let sysfs = mount_detached("sysfs", &[])?;
    let path = format!("class/net/{}/tap{}/dev", link.name, link.index);
    let numbers = io::read_to_string(File::from(fs::openat(
        &sysfs,
        path,
        OFlags::CLOEXEC,
        Mode::empty(),
    )?))?;
    let device = numbers
        .trim()
        .split_once(':')
        .and_then(|(major, minor)| Some(fs::makedev(major.parse().ok()?, minor.parse().ok()?)));
    let folder = mount_detached("tmpfs", &[])?;
    fs::mknodat(
        &folder,
        "tap",
        FileType::CharacterDevice,
        Mode::RUSR | Mode::WUSR,
        device.ok_or(io::ErrorKind::InvalidData)?,
    )?;
    Ok(folder)
}
