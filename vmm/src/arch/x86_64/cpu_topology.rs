//! Sockets, cores and threads, and the APIC ids that encode them.

use crate::error::{Result, ensure};

/// The next id is the broadcast address, and any above it needs an IOMMU to be interrupted.
const MAX_APIC_ID: u32 = 254;

/// How the vCPUs that a VM can come to have are grouped.
#[derive(Clone, Copy)]
pub struct CpuTopology {
    pub max_count: u32,
    pub threads_per_core: u32,
    pub cores_per_socket: u32,
}

impl CpuTopology {
    pub fn new(config: &spec::MachineConfig) -> Result<Self> {
        let max_count = u32::from(config.max_vcpus());
        let threads_per_core = u32::from(config.threads());
        let topology = Self {
            max_count,
            threads_per_core,
            cores_per_socket: max_count / u32::from(config.sockets.unwrap_or(1)) / threads_per_core,
        };
        ensure!(
            topology.apic_id(max_count - 1) <= MAX_APIC_ID,
            "machine-config: {max_count} vCPUs in this layout need APIC ids above {MAX_APIC_ID}; \
             make the threads of a core and the cores of a socket powers of two"
        );
        Ok(topology)
    }

    pub fn threads_per_socket(self) -> u32 {
        self.threads_per_core * self.cores_per_socket
    }

    /// Thread, core and socket each have bits of their own in an id, so some ids go unused.
    pub fn ids_per_core(self) -> u32 {
        self.threads_per_core.next_power_of_two()
    }

    pub fn ids_per_socket(self) -> u32 {
        self.cores_per_socket.next_power_of_two() * self.ids_per_core()
    }

    pub fn apic_id(self, index: u32) -> u32 {
        let (core, thread) = (index / self.threads_per_core, index % self.threads_per_core);
        let (socket, core) = (core / self.cores_per_socket, core % self.cores_per_socket);
        socket * self.ids_per_socket() + core * self.ids_per_core() + thread
    }

    /// Of every vCPU, plugged in or not, by index.
    pub fn apic_ids(self) -> impl Iterator<Item = u8> {
        (0..self.max_count).map(move |index| self.apic_id(index) as u8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(vcpu_count: u8, sockets: u8, threads: u8) -> Result<Vec<u8>> {
        let config = spec::MachineConfig {
            vcpu_count,
            sockets: Some(sockets),
            threads_per_core: Some(threads),
            ..Default::default()
        };
        Ok(CpuTopology::new(&config)?.apic_ids().collect())
    }

    #[test]
    fn cores_and_sockets_start_on_a_power_of_two() {
        assert_eq!(ids(6, 2, 1).unwrap(), [0, 1, 2, 4, 5, 6]);
        assert_eq!(ids(6, 1, 3).unwrap(), [0, 1, 2, 4, 5, 6]);
        assert_eq!(ids(12, 2, 2).unwrap()[4..8], [4, 5, 8, 9]);
        assert_eq!(ids(254, 1, 2).unwrap().last(), Some(&253));
        assert!(ids(240, 1, 3).is_err());
    }
}
