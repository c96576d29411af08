//! An io_uring that can do nothing but read and write one file.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use io_uring::register::Restriction;
use io_uring::{IoUring, opcode, squeue, types};

use super::Buffers;

const SLOTS: usize = 128;
const REGISTER_PROBE: u8 = 8;

/// Whether a request reads the file or writes it.
#[derive(Clone, Copy)]
pub enum Direction {
    Read,
    Write,
}

/// An io_uring for one file. It holds each request, with its buffers and a `T`, until the kernel is
/// done with it.
pub struct Ring<T> {
    ring: IoUring,
    /// Never grows past its first capacity, since the kernel is given pointers into it.
    slots: Vec<Option<(Buffers<'static>, T)>>,
    free: Vec<usize>,
}

impl<T> Ring<T> {
    pub fn new(file: &File) -> io::Result<Self> {
        let ring = IoUring::builder().setup_r_disabled().build(SLOTS as u32)?;
        let submitter = ring.submitter();
        submitter.register_files(&[file.as_raw_fd()])?;
        // Ring operations bypass seccomp, so the ring gets a filter of its own.
        submitter.register_restrictions(&mut [
            // Newer kernels restrict registration only if one such operation is allowed.
            Restriction::register_op(REGISTER_PROBE),
            Restriction::sqe_op(opcode::Read::CODE),
            Restriction::sqe_op(opcode::Readv::CODE),
            Restriction::sqe_op(opcode::Writev::CODE),
            Restriction::sqe_flags_required(squeue::Flags::FIXED_FILE.bits()),
        ])?;
        submitter.register_enable_rings()?;
        Ok(Self {
            ring,
            slots: Vec::with_capacity(SLOTS),
            free: Vec::new(),
        })
    }

    pub fn in_flight(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn has_room(&self) -> bool {
        self.in_flight() < SLOTS
    }

    /// Queues a request for the next `submit`. There must be room.
    pub fn push(&mut self, direction: Direction, offset: u64, buffers: Buffers<'static>, tag: T) {
        assert!(self.has_room());
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        let list = self.slots[slot].insert((buffers, tag)).0.iovecs();
        let (file, count) = (types::Fixed(0), list.len() as u32);
        let entry = match direction {
            Direction::Read if count == 1 => {
                opcode::Read::new(file, list[0].iov_base.cast(), list[0].iov_len as u32)
                    .offset(offset)
                    .build()
            }
            Direction::Read => opcode::Readv::new(file, list.as_ptr(), count)
                .offset(offset)
                .build(),
            Direction::Write => opcode::Writev::new(file, list.as_ptr(), count)
                .offset(offset)
                .build(),
        };
        // SAFETY: The slot keeps the list in place and its memory mapped until the completion is
        // taken, and `drop` waits for that.
        let pushed = unsafe { self.ring.submission().push(&entry.user_data(slot as u64)) };
        pushed.expect("the queue has an entry for every slot");
    }

    pub fn submit(&mut self) -> io::Result<()> {
        if !self.ring.submission().is_empty() {
            self.ring.submit()?;
        }
        Ok(())
    }

    /// A finished request, and how many bytes it moved if it did not fail.
    pub fn pop(&mut self) -> Option<(Buffers<'static>, T, Option<usize>)> {
        let completion = self.ring.completion().next()?;
        let slot = completion.user_data() as usize;
        let (buffers, tag) = self.slots[slot].take()?;
        self.free.push(slot);
        Some((buffers, tag, completion.result().try_into().ok()))
    }

    /// Waits until `pop` may have something.
    pub fn wait(&mut self) {
        // What can fail here passes: an interruption, or a shortage of memory.
        let _ = self.ring.submit_and_wait(1);
    }
}

impl<T> AsFd for Ring<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: The ring owns the descriptor for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) }
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        while self.in_flight() > 0 {
            if self.pop().is_none() {
                self.wait();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ring_refuses_other_operations_and_other_files() {
        let file = tempfile::tempfile().unwrap();
        let mut ring = Ring::<()>::new(&file).expect("this test needs io_uring");
        let unregistered = types::Fd(file.as_raw_fd());
        let attempts = [
            (
                opcode::Readv::new(types::Fixed(0), std::ptr::null(), 0).build(),
                0,
            ),
            (
                opcode::Readv::new(unregistered, std::ptr::null(), 0).build(),
                -libc::EACCES,
            ),
            (opcode::Fsync::new(types::Fixed(0)).build(), -libc::EACCES),
            (
                opcode::OpenAt::new(types::Fd(libc::AT_FDCWD), c"/".as_ptr()).build(),
                -libc::EACCES,
            ),
            (
                opcode::Socket::new(libc::AF_UNIX, libc::SOCK_STREAM, 0).build(),
                -libc::EACCES,
            ),
        ];
        for (entry, expected) in attempts {
            // SAFETY: The only memory that an entry refers to is static.
            unsafe { ring.ring.submission().push(&entry).unwrap() };
            ring.ring.submit_and_wait(1).unwrap();
            assert_eq!(ring.ring.completion().next().unwrap().result(), expected);
        }
        assert!(ring.ring.submitter().unregister_files().is_err());
    }
}
