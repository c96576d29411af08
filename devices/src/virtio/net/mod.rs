//! virtio-net, on a tap.
//!
//! A `SOCK_SEQPACKET` socket can stand for the tap. Each message is then what a read or a write of
//! the tap would be: a virtio header and one frame.

mod announce;
mod control;
mod pair;
mod receive;
mod vhost_net;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileTypeExt;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

use announce::GuestMac;
use control::{ControlQueue, TapQueues};
use pair::{Limits, Pair};
use vhost_net::VhostPair;

use super::worker::Worker;
use super::{DeviceCapabilities, DeviceContext, VirtioDevice, Virtqueue, features, has_feature};
use crate::mmds::Stack;
use crate::rate::Limiter;
use crate::state::{State, Versioned};
use crate::{lock, sys};

const QUEUE_SIZE: u16 = 256;
/// The virtio header in front of every frame.
const HEADER_LEN: usize = 12;

const OFFLOADS: [u32; 8] = [
    VIRTIO_NET_F_CSUM,
    VIRTIO_NET_F_HOST_TSO4,
    VIRTIO_NET_F_HOST_TSO6,
    VIRTIO_NET_F_HOST_ECN,
    VIRTIO_NET_F_GUEST_CSUM,
    VIRTIO_NET_F_GUEST_TSO4,
    VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_GUEST_ECN,
];

/// The saved state of a [`Net`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct NetState {
    active_pairs: u16,
    #[serde(default)]
    guest_mac: Option<[u8; 6]>,
}

impl Versioned for NetState {}

/// The host's side of one queue pair.
pub struct TapQueue {
    pub tap: File,
    /// An open `/dev/vhost-net`.
    pub vhost: Option<File>,
}

enum PairWorker {
    Own(Worker<Pair>),
    Vhost(Worker<VhostPair>),
}

/// A network interface, with a worker thread for each pair of receive and transmit queues.
pub struct Net {
    pairs: Vec<PairWorker>,
    control: Option<Worker<ControlQueue>>,
    control_is_third: bool,
    taps: Arc<TapQueues>,
    limits: Arc<Mutex<Limits>>,
    guest_mac: Arc<GuestMac>,
    features: u64,
    config: Vec<u8>,
}

impl Net {
    pub fn new(
        context: Arc<DeviceContext>,
        config: &spec::NetworkInterface,
        queues: Vec<TapQueue>,
        mmds: Option<Stack>,
        saved: Option<NetState>,
    ) -> io::Result<Self> {
        let (limits, mmds) = (
            Arc::<Mutex<Limits>>::default(),
            mmds.map(Mutex::new).map(Arc::new),
        );
        let known_mac = (config.guest_mac.map(|mac| mac.0)).or_else(|| saved.as_ref()?.guest_mac);
        let guest_mac =
            Arc::new(known_mac.map_or_else(GuestMac::default, |it| GuestMac(it.into())));
        let (mut pairs, mut taps) = (Vec::new(), Vec::new());
        for (index, TapQueue { tap, vhost }) in queues.into_iter().enumerate() {
            let is_socket = tap.metadata()?.file_type().is_socket();
            if !is_socket {
                sys::set_tap_header_size(&tap, HEADER_LEN as i32)?;
            }
            rustix::io::ioctl_fionbio(&tap, true)?;
            let (tap, name) = (Arc::new(tap), format!("{}.{index}", context.name));
            taps.push(tap.clone());
            pairs.push(match vhost {
                Some(vhost) => {
                    PairWorker::Vhost(Worker::spawn(&context, name, VhostPair::new(vhost, tap)?)?)
                }
                None => PairWorker::Own(Worker::spawn(
                    &context,
                    name,
                    Pair::new(
                        tap,
                        is_socket,
                        limits.clone(),
                        guest_mac.clone(),
                        mmds.clone(),
                    ),
                )?),
            });
        }
        let taps = Arc::new(TapQueues::new(
            taps,
            saved.map_or(1, |saved| saved.active_pairs),
        ));

        let mut offered = features(&OFFLOADS) | features(&[VIRTIO_NET_F_MRG_RXBUF]);
        offered |= u64::from(config.guest_mac.is_some()) << VIRTIO_NET_F_MAC;
        offered |= u64::from(config.mtu.is_some()) << VIRTIO_NET_F_MTU;
        let mut control = None;
        if pairs.len() > 1 {
            offered |= features(&[VIRTIO_NET_F_MQ, VIRTIO_NET_F_CTRL_VQ]);
            control = Some(Worker::spawn(
                &context,
                format!("{}.ctl", context.name),
                ControlQueue(taps.clone()),
            )?);
        }
        let mac = config.guest_mac.map_or([0; 6], |mac| mac.0);
        let words = [
            VIRTIO_NET_S_LINK_UP as u16,
            pairs.len() as u16,
            config.mtu.unwrap_or(0),
        ];
        let space = [&mac, words.map(u16::to_le_bytes).as_flattened()].concat();
        let net = Self {
            pairs,
            control,
            control_is_third: false,
            taps,
            limits,
            guest_mac,
            features: offered,
            config: space,
        };
        net.set_rate_limits(config.rx_rate_limiter, config.tx_rate_limiter);
        Ok(net)
    }

    /// Makes the network's switches send the guest's frames here.
    pub fn announce(&self) {
        // As on a wire, the frame may be lost, so the caller repeats it.
        if let Some(frame) = self.guest_mac.announcement() {
            let _ = self.taps.first().write(&frame);
        }
    }

    fn swap_control_queue(&self, queues: &mut [Virtqueue]) {
        if let (true, [_, _, third, .., last]) = (self.control_is_third, queues) {
            std::mem::swap(third, last);
        }
    }

    pub fn set_rate_limits(&self, rx: Option<spec::RateLimiter>, tx: Option<spec::RateLimiter>) {
        *lock(&self.limits) = Limits {
            rx: Limiter::new(rx),
            tx: Limiter::new(tx),
        };
        for pair in &self.pairs {
            if let PairWorker::Own(worker) = pair {
                worker.post(|_, _| ());
            }
        }
    }
}

/// Has the tap send only the kinds of frame that the guest agreed to take.
fn follow_offloads(tap: &File, features: u64) -> io::Result<()> {
    let flag = |feature, flag| {
        if has_feature(features, feature) {
            flag
        } else {
            0
        }
    };
    let mut flags = flag(VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4)
        | flag(VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6);
    if flags != 0 {
        flags |= flag(VIRTIO_NET_F_GUEST_ECN, libc::TUN_F_TSO_ECN);
    }
    sys::set_tap_offloads(tap, flag(VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM | flags))
}

impl VirtioDevice for Net {
    fn capabilities(&self) -> DeviceCapabilities {
        let queues = 2 * self.pairs.len() + usize::from(self.control.is_some());
        DeviceCapabilities::new(VIRTIO_ID_NET, self.features, vec![QUEUE_SIZE; queues])
    }

    fn config(&self) -> Vec<u8> {
        self.config.clone()
    }

    fn start(&mut self, features: u64, mut queues: Vec<Virtqueue>) {
        // For a driver with one pair, the control queue is the third.
        self.control_is_third = self.control.is_some() && !has_feature(features, VIRTIO_NET_F_MQ);
        self.swap_control_queue(&mut queues);
        let mut queues = queues.into_iter();
        for pair in &self.pairs {
            let both = queues.by_ref().take(2).collect();
            match pair {
                PairWorker::Own(worker) => worker.start(features, both),
                PairWorker::Vhost(worker) => worker.start(features, both),
            }
        }
        if let Some(control) = &self.control {
            control.start(features, queues.collect());
        }
    }

    fn stop(&mut self) -> Vec<Virtqueue> {
        let pairs = self.pairs.iter().flat_map(|pair| match pair {
            PairWorker::Own(worker) => worker.stop(),
            PairWorker::Vhost(worker) => worker.stop(),
        });
        let mut queues: Vec<_> = pairs
            .chain(self.control.iter().flat_map(Worker::stop))
            .collect();
        self.swap_control_queue(&mut queues);
        queues
    }

    fn reset(&mut self) {
        self.taps.set_active(1);
    }

    fn save(&self, id: &str, state: &mut State) -> io::Result<()> {
        state.put(
            id,
            &NetState {
                active_pairs: self.taps.active(),
                guest_mac: self.guest_mac.0.get().copied(),
            },
        );
        Ok(())
    }
}
