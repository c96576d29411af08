//! Fits frames into the guest's receive buffers.

use std::collections::VecDeque;
use std::fs::File;
use std::io;

use super::HEADER_LEN;
use crate::Buffers;
use crate::virtio::queue::Chain;
use crate::virtio::{DeviceError, Virtqueue};

/// The largest frame that a tap sends: a full IP packet behind Ethernet and VLAN headers.
const LARGEST_FRAME: usize = HEADER_LEN + 18 + 65_535;
const BUFFER_COUNT_OFFSET: usize = 10;
/// Leaves room for the overflow buffer in one system call.
const MAX_SEGMENTS: usize = 1023;
/// After so many frames that each fit one chain, the next read is given only one.
const SHORT_RUN: usize = 16;

/// The receiving side of a queue pair.
#[derive(Default)]
pub struct Receiver {
    /// A frame may spread over several chains.
    pub mergeable: bool,
    /// Chains taken ahead, as a frame's size is known only once it has been read.
    chains: VecDeque<Chain>,
    capacity: usize,
    segments: usize,
    short_frames: usize,
    /// Catches the end of a frame that the chains cannot hold.
    overflow: Vec<u8>,
    /// A frame that waits for more buffers.
    held: Option<Vec<u8>>,
}

impl Receiver {
    /// Delivers a frame that was held, and says whether there is room for another.
    pub fn make_room(&mut self, queue: &mut Virtqueue) -> Result<bool, DeviceError> {
        loop {
            let exhausted = self.take_chains(queue)?;
            let Some(frame) = &self.held else {
                return Ok(!self.chains.is_empty());
            };
            if frame.len() <= self.capacity {
                let len = self.buffers(self.chains.len()).write(0, frame);
                self.deliver(len, queue)?;
            } else if exhausted && !queue.is_fully_taken() {
                return Ok(false);
            }
            // Either it was delivered, or it can never fit.
            self.held = None;
        }
    }

    /// Takes a whole frame, header included, for the next `make_room`.
    pub fn hold(&mut self, frame: Vec<u8>) {
        self.held = Some(frame);
    }

    /// Moves one frame from the tap and returns its length, or `None` if there is no frame.
    pub fn read(
        &mut self,
        tap: &File,
        queue: &mut Virtqueue,
    ) -> Result<Option<usize>, DeviceError> {
        let mut overflow = std::mem::take(&mut self.overflow);
        let chains = if self.short_frames < SHORT_RUN {
            self.chains.len()
        } else {
            1
        };
        let read = {
            let spare;
            let mut buffers = self.buffers(chains);
            let room = buffers.len();
            if room < LARGEST_FRAME && overflow.is_empty() {
                overflow = vec![0; LARGEST_FRAME];
            }
            spare = Buffers::from(overflow.as_mut_slice());
            buffers.extend(&spare);
            let read = buffers.fill_from(tap, None, 0);
            read.map(|len| (len, (len > room).then(|| buffers.to_vec(len))))
        };
        self.overflow = overflow;
        if let Ok((len, _)) = read {
            let is_short = len <= self.chains[0].writable.len();
            self.short_frames = if is_short { self.short_frames + 1 } else { 0 };
        }
        match read {
            Ok((0..HEADER_LEN, _)) => {
                Err(io::Error::other("the socket has closed, or sent no virtio header").into())
            }
            Ok((len, None)) => self.deliver(len, queue).map(|()| Some(len)),
            Ok((len, frame)) => {
                self.held = frame;
                Ok(Some(len))
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(io::Error::other(format!("cannot read the tap: {error}")).into()),
        }
    }

    pub fn stop(&mut self, queue: &mut Virtqueue) {
        queue.put_back(self.chains.len());
        *self = Self::default();
    }

    /// Returns whether it wanted more than the queue had.
    fn take_chains(&mut self, queue: &mut Virtqueue) -> Result<bool, DeviceError> {
        while self.chains.is_empty()
            || (self.mergeable && self.capacity < LARGEST_FRAME && self.segments < MAX_SEGMENTS / 2)
        {
            let Some(chain) = queue.pop()? else {
                return Ok(true);
            };
            if chain.writable.len() < HEADER_LEN
                || chain.writable.segment_count() > MAX_SEGMENTS / 2
            {
                return Err(DeviceError::guest(
                    "a receive buffer is too small, or in too many pieces",
                ));
            }
            self.capacity += chain.writable.len();
            self.segments += chain.writable.segment_count();
            self.chains.push_back(chain);
        }
        Ok(false)
    }

    fn buffers(&self, chains: usize) -> Buffers<'_> {
        let mut all = Buffers::default();
        self.chains
            .iter()
            .take(chains)
            .for_each(|chain| all.extend(&chain.writable));
        all
    }

    /// Completes the chains that a frame of `len` bytes has filled.
    fn deliver(&mut self, len: usize, queue: &mut Virtqueue) -> Result<(), DeviceError> {
        let shares = self.chains.iter().scan(len, |left, chain| {
            let share = chain.writable.len().min(*left);
            *left -= share;
            (share != 0).then_some((chain.head, share))
        });
        let count = shares.clone().count();
        self.chains[0]
            .writable
            .write(BUFFER_COUNT_OFFSET, &(count as u16).to_le_bytes());
        queue.complete_together(shares)?;
        for chain in self.chains.drain(..count) {
            self.capacity -= chain.writable.len();
            self.segments -= chain.writable.segment_count();
        }
        Ok(())
    }
}
