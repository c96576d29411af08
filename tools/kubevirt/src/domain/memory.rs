//! `domain.memory`, apart from its size.

use spec::{HugePages, MachineConfig, limits};

use crate::field::Mapping;
use crate::machine::MachineVersion;

/// Sets the size of the pages, and gives the size that the memory can grow to.
pub fn read(memory: &Mapping, version: MachineVersion, config: &mut MachineConfig) -> Option<u64> {
    memory.unsupported(&["reservedOverhead"], "raise resources.requests.memory");
    let hugepages = memory.get("hugepages");
    let page_size = hugepages.object().get("pageSize");
    match page_size.mebibytes(limits::MEMORY_MIB) {
        Some(size) if !config.mem_size_mib.is_multiple_of(size) => page_size.refuse(format_args!(
            "does not divide the guest's {}Mi of memory",
            config.mem_size_mib
        )),
        Some(2) => config.huge_pages = HugePages::Hugetlb2M,
        Some(1024) => config.huge_pages = HugePages::Hugetlb1G,
        Some(_) => page_size.refuse("must be 2Mi or 1Gi"),
        None if hugepages.is_set() && !page_size.is_set() => page_size.refuse("is required"),
        None => {}
    }

    let field = memory.get("maxGuest");
    if version == MachineVersion::V1 {
        field.note_if_asked("has no effect in machine version 1");
        return None;
    }
    let max_mib = field.mebibytes(limits::MEMORY_MIB)?;
    if max_mib < config.mem_size_mib {
        field.refuse("is less than the guest's memory");
    } else if max_mib > config.mem_size_mib && hugepages.is_set() {
        field.note("has no effect: a pod cannot be given more huge pages while it runs");
        return None;
    }
    Some(max_mib).filter(|max_mib| *max_mib > config.mem_size_mib)
}
