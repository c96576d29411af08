//! seccomp filters for the code outside the VMM that parses untrusted input.
//!
//! A call that is not listed fails with ENOSYS. Ending the process could end a VM, and the C library
//! takes that error as a reason to try an older call, or to do without.

use std::collections::BTreeMap;
use std::io;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch,
};

/// What any Rust thread needs to use its memory and its open descriptors.
const RUNTIME: &[i64] = &[
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_close,
    libc::SYS_clock_gettime,
    libc::SYS_futex,
    libc::SYS_sched_yield,
    libc::SYS_getrandom,
    libc::SYS_brk,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    // The process's signal handlers may run on this thread, and wake their reader by a socket.
    libc::SYS_sendto,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sigaltstack,
    // Without these, a crash could not end the process, and would spin.
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_tgkill,
    libc::SYS_rt_sigaction,
    libc::SYS_exit,
    libc::SYS_exit_group,
];

/// A system call that is allowed besides those that any thread needs.
#[derive(Clone, Copy)]
pub enum Allow {
    Call(i64),
    /// Only while the bits `mask` of the argument number `index` are `value`.
    Matching {
        call: i64,
        index: u8,
        mask: u32,
        value: u32,
    },
}

impl Allow {
    /// Allows `call` when its argument number `index` is `value`.
    pub const fn with(call: i64, index: u8, value: u32) -> Self {
        Self::Matching {
            call,
            index,
            mask: u32::MAX,
            value,
        }
    }

    const fn not_executable(call: i64) -> Self {
        Self::Matching {
            call,
            index: 2,
            mask: libc::PROT_EXEC as u32,
            value: 0,
        }
    }
}

/// Confines the calling thread for good, and all that it starts.
pub fn confine_thread(extra: &[Allow]) -> io::Result<()> {
    let program = compile(extra).map_err(io::Error::other)?;
    seccompiler::apply_filter(&program).map_err(io::Error::other)
}

fn compile(extra: &[Allow]) -> Result<BpfProgram, BackendError> {
    let usual = RUNTIME.iter().copied().map(Allow::Call).chain([
        Allow::not_executable(libc::SYS_mmap),
        Allow::not_executable(libc::SYS_mprotect),
        // Debug builds check each descriptor that they close.
        Allow::with(libc::SYS_fcntl, 1, libc::F_GETFD as u32),
    ]);
    let mut rules = BTreeMap::<i64, Vec<SeccompRule>>::new();
    for allow in usual.chain(extra.iter().copied()) {
        match allow {
            Allow::Call(call) => drop(rules.insert(call, Vec::new())),
            Allow::Matching {
                call,
                index,
                mask,
                value,
            } => {
                let (len, test) = (SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(mask.into()));
                let condition = SeccompCondition::new(index, len, test, value.into())?;
                (rules.entry(call).or_default()).push(SeccompRule::new(vec![condition])?);
            }
        }
    }
    let refuse = SeccompAction::Errno(libc::ENOSYS as u32);
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}

#[test]
fn a_confined_thread_can_use_its_descriptors_and_get_no_others() {
    use std::io::Write;

    let (reader, mut writer) = io::pipe().unwrap();
    let confined = std::thread::spawn(move || {
        confine_thread(&[]).unwrap();
        writer.write_all(b"still open").unwrap();
        let socket = std::os::unix::net::UnixDatagram::unbound();
        [std::fs::File::open("/").err(), socket.err()].map(|error| error?.raw_os_error())
    });
    assert_eq!(confined.join().unwrap(), [Some(libc::ENOSYS); 2]);
    assert_eq!(io::read_to_string(reader).unwrap(), "still open");
}
