//! What a VM is made of, and what it reports.
