//! Follows the migration by which the guest is to arrive.

use std::thread;

use client::{AGENT_TIMEOUT, agent_route};
use spec::{MigrationPhase, MigrationStatus};

use super::Supervisor;
use crate::migration::{Listener, NewImages};

/// What is held only until the guest has arrived, or has failed to.
pub(super) struct Arrival {
    _listener: Listener,
    new_images: NewImages,
    has_failed: bool,
}

impl Supervisor {
    pub fn expect_arrival(&mut self, listener: Listener, new_images: NewImages) {
        self.arrival = Some(Arrival {
            _listener: listener,
            new_images,
            has_failed: false,
        });
    }

    pub(super) fn on_migration(&mut self, status: &MigrationStatus) {
        let Some(arrival) = &mut self.arrival else {
            return;
        };
        match status.phase {
            MigrationPhase::Precopy => arrival.new_images.are_being_filled = true,
            MigrationPhase::Failed | MigrationPhase::Cancelled => arrival.has_failed = true,
            MigrationPhase::Completed => {
                self.end_arrival();
                self.notify(format_args!("{} has arrived", self.vm.name));
                // An agent announces itself only when it starts, so this one has to be asked.
                let api = self.vm.api.clone();
                let route = agent_route("", AGENT_TIMEOUT, &[]);
                thread::spawn(move || api.request("GET", &route).call().map(drop));
            }
            _ => {}
        }
    }

    /// The images go only if the VMM has said that it never ran the guest. One that just died may
    /// have, and then they hold the only copy of its last writes.
    pub(super) fn end_arrival(&mut self) {
        if let Some(arrival) = self.arrival.take().filter(|arrival| !arrival.has_failed) {
            arrival.new_images.keep();
        }
    }
}
