//! Carries frames between the VMM and passt, without looking into them.
//!
//! passt speaks a stream, in which each frame follows its length. The VMM gets a socket of whole
//! messages instead, so that a reboot or a snapshot can never come in the middle of a frame.

use std::io::{self, IoSlice, Read, Write};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::thread;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

/// The virtio header before each of the VMM's frames. All zeroes asks for nothing. What the guest
/// asks for in it can be dropped, since passt verifies no checksum and takes large segments.
const HEADER_LEN: usize = 12;
/// passt hangs up on any other.
const FRAME_LENS: RangeInclusive<usize> = 14..=65_535;

/// Gives the socket that the VMM takes for a tap. With no `passt`, the guest's frames are lost.
pub fn start(passt: Option<UnixStream>) -> io::Result<OwnedFd> {
    let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
    let (ours, theirs) = socketpair(AddressFamily::UNIX, kind, flags, None)?;
    let vmm = UnixDatagram::from(ours);
    if let Some(passt) = &passt {
        let (passt, vmm) = (passt.try_clone()?, vmm.try_clone()?);
        thread::spawn(move || to_guest(&passt, &vmm));
    }
    thread::spawn(move || from_guest(&vmm, passt));
    Ok(theirs)
}

/// Goes on until the VMM closes its end. If passt dies first, the guest just has a dead link.
fn from_guest(vmm: &UnixDatagram, passt: Option<UnixStream>) {
    let mut message = vec![0; HEADER_LEN + FRAME_LENS.end() + 1];
    loop {
        match vmm.recv(&mut message) {
            Ok(len) if FRAME_LENS.contains(&len.saturating_sub(HEADER_LEN)) => {
                let frame = &message[HEADER_LEN..len];
                let _ = passt.as_ref().map(|passt| send_frame(passt, frame));
            }
            // A guest can send an empty message, which reads just as the end does.
            Ok(0) if has_hung_up(vmm) => break,
            Err(error) if error.kind() != io::ErrorKind::Interrupted => break,
            _ => {}
        }
    }
    // This ends passt and the other thread. It frees the published ports.
    let _ = passt.map(|passt| passt.shutdown(std::net::Shutdown::Write));
}

fn has_hung_up(socket: &UnixDatagram) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let mut watched = [PollFd::new(socket, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready != 0)
}

fn to_guest(passt: &UnixStream, vmm: &UnixDatagram) -> io::Result<()> {
    let (mut passt, mut message) = (io::BufReader::new(passt), vec![0; HEADER_LEN]);
    loop {
        message.truncate(HEADER_LEN);
        receive_frame(&mut passt, &mut message)?;
        // If the VMM has gone, passt is still read, so that it can notice that and end.
        let _ = rustix::io::retry_on_intr(|| rustix::io::write(vmm, &message));
    }
}

pub fn send_frame(mut passt: &UnixStream, frame: &[u8]) -> io::Result<()> {
    let length = (frame.len() as u32).to_be_bytes();
    let mut pieces = &mut [IoSlice::new(&length), IoSlice::new(frame)][..];
    while !pieces.is_empty() {
        match passt.write_vectored(pieces) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            written => IoSlice::advance_slices(&mut pieces, written?),
        }
    }
    Ok(())
}

/// Appends the next frame to `message`.
pub fn receive_frame(mut passt: impl Read, message: &mut Vec<u8>) -> io::Result<()> {
    let mut length = [0; 4];
    passt.read_exact(&mut length)?;
    let (start, len) = (message.len(), u32::from_be_bytes(length) as usize);
    if !FRAME_LENS.contains(&len) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    message.resize(start + len, 0);
    passt.read_exact(&mut message[start..])
}
