//! The headers of ELF kernels and of bzImages.
#![no_main]

use husk_rig::catalog::file_with;

libfuzzer_sys::fuzz_target!(|image: &[u8]| {
    let _ = vmm::fuzzing::load_kernel(file_with(image), file_with(b"an initrd"), husk_rig::ram);
});
